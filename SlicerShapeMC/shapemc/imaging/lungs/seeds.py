"""Finding the cores of the lungs, and of the other air that touches them."""

import numpy as np

from shapemc.arrays import Bools, Floats, Ints
from shapemc.imaging.lungs.chest import Chest, no_lungs
from shapemc.imaging.lungs.grid import bounds
from shapemc.imaging.morphology import Pieces, dilated, eroded

RIGHT, LEFT, AIRWAY, GAS = 1, 2, 3, 4

_PURE_AIR = -955.0  # HU; tissue and blood keep the mean of a lung above this, short of severe emphysema
_LARGEST_GAS = 800.0  # mL; a lung that dark is overinflated, and larger than a pocket of bowel gas
_SMALLEST_LUNG = 100.0  # mL of core, which is about half of a lung


def seeds_of(chest: Chest) -> Ints:
    """RIGHT, LEFT, AIRWAY and GAS deep inside each, and 0 elsewhere."""
    # Peeling one layer off the clear air closes the gaps in thin walls, and cuts the small bronchi.
    cores = Pieces(eroded(chest.clear, max(3.0, chest.spacing[1:].max()), chest.spacing), chest.spacing)
    densities = cores.means(chest.hu)
    is_lung = _lung_cores(chest, cores, densities)
    lungs = cores.mask(is_lung)
    lung_density = float(np.average(densities[is_lung], weights=cores.sizes[is_lung]))

    positions = chest.positions(lungs)
    airways = _airways(chest, positions, lungs, lung_density)
    # A bulla is as dark as gas, but has lung beneath it.
    rests_on_lung = cores.means(np.logical_or.accumulate(lungs, axis=0)) > 0.5
    gas = cores.mask(~is_lung & ~rests_on_lung & (densities < np.clip(lung_density - 25, _PURE_AIR, -900)))

    seeds = _sides(chest, positions[2], lungs & ~dilated(airways, 10.0, chest.spacing))
    seeds[gas] = GAS
    seeds[airways] = AIRWAY
    return seeds


def _lung_cores(chest: Chest, cores: Pieces, densities: Floats) -> Bools:
    """Which cores are lung: large, walled in by the body, not pure air, level with the largest and like it."""
    inside = cores.means(chest.inside)
    overinflated = (cores.millilitres > _LARGEST_GAS) & (inside > 0.6)
    volumes = cores.millilitres * (overinflated | ((inside > 0.15) & (densities > _PURE_AIR)))
    if volumes.max(initial=0) < _SMALLEST_LUNG:
        raise no_lungs("the air inside the body is too little, or is gas without lung tissue")
    heights = np.arange(len(chest.hu))[:, None, None] * chest.spacing[0]
    main = volumes.argmax()
    centres = cores.means(heights)
    level = cores.means(heights > centres[main] - 30) > 0.1
    alike = overinflated | (densities > min(densities[main] - 80, -930))
    # However dark, a hollow of like size right beside a lung is the other lung.
    beside = (cores.millilitres > 0.5 * volumes[main]) & (inside > 0.6) & (abs(centres - centres[main]) < 40)
    return beside | ((volumes > 0.05 * volumes[main]) & level & alike)


def _airways(chest: Chest, positions: tuple[Floats, ...], lungs: Bools, lung_density: float) -> Bools:
    """The trachea and main bronchi: dark, central stacks of small axial cross-sections."""
    up, back, left = positions
    depths = back[:, bounds(lungs)[1]]
    sections = Pieces(chest.clear, chest.spacing, axial=True)
    areas = sections.sizes * chest.spacing[1:].prod()
    central = (abs(sections.means(left)) < 55) & (abs(sections.means(back) - depths.mean()) < 0.25 * np.ptp(depths))
    dark = sections.means(chest.hu) < max(lung_density, -880)
    stacks = Pieces(sections.mask(central & dark & (areas > 25) & (areas < 800)), chest.spacing)
    # A lung's apex has small sections too, but only for a centimetre or so.
    lengths = np.sqrt(12 * np.maximum(stacks.means(up**2) - stacks.means(up) ** 2, 0))
    return stacks.mask(lengths > 20)


def _sides(chest: Chest, left: Floats, lungs: Bools) -> Ints:
    """RIGHT or LEFT for each piece of lung core. A piece that spans both sides is worn down until it parts."""
    seeds = np.zeros(lungs.shape, np.uint8)
    for _ in range(4):
        pieces = Pieces(lungs, chest.spacing)
        spans = np.minimum(pieces.means(left > 30), pieces.means(left < -30)) > 0.12
        centres = np.where(spans, 0, pieces.means(left))
        seeds[pieces.mask(centres < -25)] = RIGHT
        seeds[pieces.mask(centres > 25)] = LEFT
        if not spans.any():
            return seeds
        joined = pieces.mask(spans)
        lungs = eroded(joined, max(2.5, chest.spacing[1:].max()), chest.spacing)
    seeds[joined & (left < -40)] = RIGHT
    seeds[joined & (left > 40)] = LEFT
    return seeds
