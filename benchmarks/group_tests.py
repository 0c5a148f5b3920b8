"""The group tests: their power, their false alarms, a planted bump from files to report, and their speed.

python benchmarks/group_tests.py [power] [false_alarms] [cut_off] [planted] [speed]
"""

import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import shapemc
from common import DATA, scorer, seconds

NULL_DRAWS = 1000
PERMUTATIONS = 200
GROUP = np.arange(20) % 2
LABEL_MAPS = sorted((DATA / "lidc_lobe_masks").glob("*.nrrd"))
RIGHT_LOBES = (4, 6)  # the lowest and the highest label of the right lung


def lungs():
    data = np.load(DATA / "benchmarks" / "lungs.npz")
    return data["samples"].astype(float), data["faces"]


def power():
    """Run the independent scorer, which plants bumps in one of two groups of ten lungs."""
    check = scorer("group_power")
    for effect in check.EFFECTS:
        print(effect, check.power({"Hotelling": check.hotelling, "shapemc": check.project}, effect, 200), flush=True)


def print_false_alarms(name, draw_study):
    """Print how often the whole shape, the map and the size are significant when the groups do not differ."""
    random = np.random.default_rng(0)
    p_values = []
    for seed in range(NULL_DRAWS):
        shapes, table, options = draw_study(random)
        study = shapemc.compare(shapes, table, by="group", permutations=PERMUTATIONS, seed=seed, **options)
        p_values.append([study.p, study.point_p.min(), study.size_anova["group"].p])
    whole, anywhere, size = (np.array(p_values) <= 0.05).mean(axis=0)
    print(f"{name}: whole shape {whole:.1%}, map {anywhere:.1%}, size {size:.1%}", flush=True)


def false_alarms():
    shapes, faces = lungs()
    mean = shapemc.Mesh(shapes.mean(axis=0), faces)

    def plain(random):
        return random.permutation(shapes)[:20], {"group": GROUP}, {"faces": faces}

    def confounded(random):
        """One group is 12 years older, and age raises a bump of 0.5 mm a year."""
        ages = 55 + 12 * GROUP + 8 * random.standard_normal(20)
        centre = random.integers(len(mean.points))
        distances = np.linalg.norm(mean.points - mean.points[centre], axis=1)
        bump = 0.5 * np.exp(-((distances / 30) ** 2) / 2)[:, None] * mean.point_normals[centre]
        aged_shapes = random.permutation(shapes)[:20] + (ages - 60)[:, None, None] * bump
        return aged_shapes, {"group": GROUP, "age": ages}, {"faces": faces, "adjust": ["age"]}

    def paired(random):
        """Both scans of a patient are one lung, each with 30% of another lung's difference from the mean."""
        drawn = random.permutation(shapes)
        scans = np.repeat(drawn[:10], 2, axis=0) + 0.3 * (drawn[10:30] - mean.points)
        return scans, {"group": GROUP, "patient": np.arange(20) // 2}, {"faces": faces, "paired": "patient"}

    def unequal(random):
        """Six lungs lie twice as far from the mean as 24 others. That also makes them larger on average."""
        is_patient = np.arange(30) < 6
        factors = np.where(is_patient, 1.4, 0.7)[:, None, None]
        drawn = mean.points + factors * (random.permutation(shapes)[:30] - mean.points)
        return drawn, {"group": is_patient.astype(int)}, {"faces": faces}

    for draw_study in (plain, confounded, paired, unequal):
        print_false_alarms(draw_study.__name__, draw_study)


def right_lung(path):
    return sitk.BinaryThreshold(sitk.ReadImage(path), *RIGHT_LOBES)


def without_base(lung, share):
    """Return the image without the slices that hold the lowest `share` of the lung's height."""
    lung = sitk.DICOMOrient(lung, "LPS")
    slices = np.flatnonzero(sitk.GetArrayViewFromImage(lung).any(axis=(1, 2)))
    return lung[:, :, int(slices[int(share * len(slices))]) :]


def cut_off():
    """Register every lung twice, whole and with its base cut off. One group's scans are then all cut off."""
    random = np.random.default_rng(0)
    whole = [right_lung(path) for path in LABEL_MAPS]
    cut = [without_base(lung, random.uniform(0.15, 0.3)) for lung in whole]
    cohort = shapemc.correspond(whole, structure="right-lung")
    atlas = shapemc.Mesh(cohort.domain.atlas, cohort.domain.faces)
    cut_samples = shapemc.correspond(cut, structure="right-lung", template=atlas).samples

    def one_group_cut_off(random):
        patients = random.permutation(len(whole))[:20]
        shapes = np.where(GROUP[:, None, None], cut_samples[patients], cohort.samples[patients])
        return shapes, {"group": GROUP}, {"faces": cohort.domain.faces}

    print_false_alarms("one group cut off", one_group_cut_off)


def with_bump(lung, height, width):
    """Return the label map with a Gaussian bump on its lateral wall, of a `height` and a `width` in mm."""
    lung = sitk.DICOMOrient(lung, "LPS")
    voxels = sitk.GetArrayFromImage(lung)
    spacing = np.array(lung.GetSpacing())[::-1]
    k, j, _ = np.argwhere(voxels).mean(axis=0).round().astype(int)
    wall = np.flatnonzero(voxels[k, j])[0]
    voxels = np.pad(voxels, ((0, 0), (0, 0), (margin := int(2 * height / spacing[2]), 0)))
    depth, row = np.ogrid[: voxels.shape[0], : voxels.shape[1]]
    squared_distances = ((depth - k) * spacing[0]) ** 2 + ((row - j) * spacing[1]) ** 2
    shifts = (height * np.exp(-squared_distances / (2 * width**2)) / spacing[2]).round().astype(int)
    near_wall = slice(0, margin + wall + int(40 / spacing[2]))
    bumped = voxels.copy()
    for shift in range(1, shifts.max() + 1):
        bumped[shifts >= shift, near_wall] |= np.roll(voxels[shifts >= shift], -shift, axis=1)[:, near_wall]
    image = sitk.GetImageFromArray(bumped)
    image.SetSpacing(lung.GetSpacing())
    image.SetOrigin(lung.TransformIndexToPhysicalPoint((-margin, 0, 0)))
    return image, np.array(lung.TransformIndexToPhysicalPoint((int(wall), int(j), int(k))))


def planted(height=10, width=20):
    """Plant a bump in every second label map, and go from the files to the report."""
    folder = Path(tempfile.mkdtemp())
    rows = ["case,group"]
    centres = {}
    for index, path in enumerate(LABEL_MAPS):
        name = f"p{index:02}"
        image = right_lung(path)
        if index % 2:
            image, centres[name] = with_bump(image, height, width)
        shapemc.write_image(image, folder / "in" / f"{name}.nrrd")
        rows.append(f"{name},{'bump' if index % 2 else 'control'}")
    (folder / "patients.csv").write_text("\n".join(rows))
    cohort = shapemc.build(folder / "in", folder / "out", structure="right-lung").cohort
    study = shapemc.compare(folder / "out", folder / "patients.csv", by="group")
    region = study.regions[0]
    peaks = [cohort.shapes[cohort.names.index(name), region.peak] for name in centres]
    along_wall = np.linalg.norm(np.mean(np.array(peaks) - list(centres.values()), axis=0)[1:])
    print(*study.summary, sep="\n")
    print(f"Planted {height} mm; found {region.effect:+.1f} mm, {along_wall:.1f} mm from its centre along the wall.")
    print(f"The report is in {study.save(folder / 'study')}")


def speed():
    shapes, faces = lungs()
    model = shapemc.learn(shapes, faces=faces, method="pca")
    for cases, subdivisions, permutations in ((100, 0, 10_000), (200, 0, 10_000), (100, 1, 10_000), (100, 0, 20_000)):
        samples = model.sample(cases) + np.random.default_rng(0).normal(0, 0.5, (cases, *model.mean.shape))
        triangles = faces
        if subdivisions:  # a new point in the middle of each triangle
            middles = len(model.mean) + np.arange(len(faces))
            samples = np.concatenate([samples, samples[:, faces].mean(axis=2)], axis=1)
            triangles = np.vstack([np.c_[faces[:, i], faces[:, (i + 1) % 3], middles] for i in range(3)])

        def run(samples=samples, triangles=triangles, permutations=permutations):
            groups = {"group": np.arange(len(samples)) % 2}
            shapemc.compare(samples, groups, by="group", faces=triangles, permutations=permutations)

        elapsed = seconds(run)
        tracemalloc.start()
        run()
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        print(f"{cases} cases, {samples.shape[1]} points, {permutations} draws: {elapsed:.2f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("power", "false_alarms", "cut_off", "planted", "speed"):
        globals()[part]()
