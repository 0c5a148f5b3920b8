"""Resuming after a kill, and time and memory for a large cohort. Needs Linux.

python benchmarks/long_runs.py [kills] [scale]
"""

import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from common import DATA, measured_command

BUILD = [sys.executable, "-m", "shapemc", "build"]
MASKS = sorted((DATA / "lidc_lobe_masks").glob("*.nrrd"))


def kills(folder: Path, count: int = 20) -> None:
    command = [*BUILD, *map(str, sorted((DATA / "hippocampus_masks").glob("*.gz"))[:5]), "--labels", "1,2", "-o"]
    seconds, _ = measured_command([*command, folder / "whole"])
    same = killed = 0
    for attempt, moment in enumerate(np.random.default_rng(0).uniform(0.1, 0.95, count) * seconds):
        out = folder / str(attempt)
        try:
            subprocess.run([*command, out], timeout=moment, capture_output=True)
        except subprocess.TimeoutExpired:
            killed += 1
        measured_command([*command, out])
        same += (out / "model.shapemc").read_bytes() == (folder / "whole" / "model.shapemc").read_bytes()
    print(f"{killed} of {count} builds were killed; {same} resumed to the same bytes")


def scale(folder: Path) -> None:
    """Ten copies of each label map, each with other voxel sizes, so that none is refused as a duplicate."""
    random = np.random.default_rng(0)
    for copy in range(10):
        (folder / f"in{copy}").mkdir()
        for path in MASKS:
            header, voxels = path.read_bytes().split(b"\n\n", 1)
            (line,) = re.findall(rb"space directions:.*", header)
            x, y, z = np.array(re.findall(rb"[\d.]+", line), float)[::4] * random.uniform(0.96, 1.04, 3)
            header = header.replace(line, f"space directions: ({x},0,0) (0,{y},0) (0,0,{z})".encode())
            (folder / f"in{copy}" / f"{copy}-{path.name}").write_bytes(header + b"\n\n" + voxels)
    (few_s, few_gb), (many_s, many_gb) = (
        measured_command([*BUILD, *(folder / f"in{copy}" for copy in range(copies)), "-o", folder / f"out{copies}"])
        for copies in (1, 10)
    )
    print(f"36 cases: {few_s:.1f} s, {few_gb:.2f} GB; 360 cases: {many_s:.1f} s, {many_gb:.2f} GB")
    print(f"{many_s / few_s:.1f}× the time and {many_gb / few_gb:.2f}× the memory")


if __name__ == "__main__":
    for part in (kills, scale):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with TemporaryDirectory() as scratch:
                part(Path(scratch))
