"""Resuming a build after it was killed, and the time and memory for a large cohort. Needs Linux.

python benchmarks/long_runs.py [kills] [scale]
"""

import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from common import DATA, measured_command

BUILD_COMMAND = [sys.executable, "-m", "shapemc", "build"]
LOBE_MAPS = sorted((DATA / "lidc_lobe_masks").glob("*.nrrd"))
HIPPOCAMPI = sorted((DATA / "hippocampus_masks").glob("*.gz"))
KILLED_BUILDS = 20
COPIES = 10  # of each label map, in the large cohort


def main() -> None:
    benchmarks = {"kills": kill_and_resume, "scale": compare_cohort_sizes}
    for name in sys.argv[1:] or benchmarks:
        with TemporaryDirectory() as folder:
            benchmarks[name](Path(folder))


def kill_and_resume(folder: Path) -> None:
    """Kill builds at random moments, run each again, and compare its model with that of an undisturbed build."""
    command = [*BUILD_COMMAND, *map(str, HIPPOCAMPI[:5]), "--labels", "1,2", "-o"]
    build_seconds, _ = measured_command([*command, folder / "whole"])
    expected_model = (folder / "whole" / "model.shapemc").read_bytes()
    timeouts = np.random.default_rng(0).uniform(0.1, 0.95, KILLED_BUILDS) * build_seconds

    killed_count = 0
    identical_count = 0
    for attempt, timeout in enumerate(timeouts):
        out = folder / str(attempt)
        try:
            subprocess.run([*command, out], timeout=timeout, capture_output=True)
        except subprocess.TimeoutExpired:
            killed_count += 1
        measured_command([*command, out])
        if (out / "model.shapemc").read_bytes() == expected_model:
            identical_count += 1
    print(f"{killed_count} of {KILLED_BUILDS} builds were killed; {identical_count} resumed to the same bytes")


def compare_cohort_sizes(folder: Path) -> None:
    """Build from one copy of the label maps, and from all the copies."""
    random = np.random.default_rng(0)
    input_folders = [folder / f"in{copy}" for copy in range(COPIES)]
    for copy, input_folder in enumerate(input_folders):
        input_folder.mkdir()
        for path in LOBE_MAPS:
            write_rescaled(path, input_folder / f"{copy}-{path.name}", random.uniform(0.96, 1.04, 3))

    small_seconds, small_gigabytes = measured_command([*BUILD_COMMAND, input_folders[0], "-o", folder / "small"])
    large_seconds, large_gigabytes = measured_command(
        [*BUILD_COMMAND, *input_folders, "--allow-repeats", "-o", folder / "large"]
    )
    print(
        f"{len(LOBE_MAPS)} cases: {small_seconds:.1f} s, {small_gigabytes:.2f} GB; "
        f"{COPIES * len(LOBE_MAPS)} cases: {large_seconds:.1f} s, {large_gigabytes:.2f} GB"
    )
    print(f"{large_seconds / small_seconds:.1f}× the time and {large_gigabytes / small_gigabytes:.2f}× the memory")


def write_rescaled(source: Path, destination: Path, factors: np.ndarray) -> None:
    """Copy an axis-aligned NRRD file with other voxel sizes, so that it is not an exact copy.

    Only the header is edited, which avoids compressing the voxels again.
    """
    header, voxels = source.read_bytes().split(b"\n\n", 1)
    (directions_line,) = re.findall(rb"space directions:.*", header)
    matrix = np.array(re.findall(rb"[\d.]+", directions_line), float).reshape(3, 3)
    x, y, z = np.diag(matrix) * factors
    header = header.replace(directions_line, f"space directions: ({x},0,0) (0,{y},0) (0,0,{z})".encode())
    destination.write_bytes(header + b"\n\n" + voxels)


if __name__ == "__main__":
    main()
