"""The time and the peak memory of learning from ten fields of SIDE³ vectors, at rank 40.

    python benchmarks/motion_scale.py [--methods pimc local] [--sides 40 63 100]

Each run has a process of its own, so that its peak memory can be measured.
"""

import sys
from argparse import ArgumentParser
from itertools import product

import numpy as np

import shapemc
from common import measured_command

FIELD_COUNT = 10
RANK = 40
EXTENT = 300  # mm along each side of the grid
WAVES = 6  # plane waves in each field
WAVENUMBER_DEVIATION = 0.015  # radians per mm
AMPLITUDE_DEVIATION = 3  # mm


def learn_from_random_fields(method: str, side: int) -> None:
    """Learn a model from smooth fields on side³ nodes, each of which is a sum of random plane waves."""
    rng = np.random.default_rng(0)
    positions = np.indices((side, side, side)).reshape(3, -1).T * (EXTENT / side)
    fields = np.empty((FIELD_COUNT, len(positions), 3))
    for field in fields:
        wave_vectors = rng.normal(0, WAVENUMBER_DEVIATION, (3, WAVES))
        amplitudes = rng.normal(0, AMPLITUDE_DEVIATION, (WAVES, 3))
        field[:] = np.sin(positions @ wave_vectors) @ amplitudes
    shapemc.learn(fields, positions=positions, method=method, rank=RANK)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=["pimc", "local"])
    parser.add_argument("--sides", nargs="+", type=int, default=[40, 63, 100])
    parser.add_argument("--here", action="store_true", help="learn in this process, and print nothing")
    options = parser.parse_args()
    for method, side in product(options.methods, options.sides):
        if options.here:
            learn_from_random_fields(method, side)
            continue
        command = [sys.executable, __file__, "--here", "--methods", method, "--sides", side]
        seconds, gigabytes = measured_command(command)
        print(f"{method}, m = {3 * side**3:,}: {seconds:.1f} s, {gigabytes:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
