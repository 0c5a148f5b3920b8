"""Time and peak memory of learning from ten fields of SIDE³ vectors at rank 40, each run in a process of its own.

python benchmarks/motion_scale.py [--methods pimc local] [--sides 40 63 100]
"""

import sys
from argparse import ArgumentParser

import numpy as np

import shapemc
from common import measured_command


def learn(method: str, side: int) -> None:
    """From random smooth fields."""
    rng, positions = np.random.default_rng(0), np.indices((side,) * 3).reshape(3, -1).T * (300 / side)
    fields = np.stack([np.sin(positions @ rng.normal(0, 0.015, (3, 6))) @ rng.normal(0, 3, (6, 3)) for _ in range(10)])
    shapemc.learn(fields, positions=positions, method=method, rank=40)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=["pimc", "local"])
    parser.add_argument("--sides", nargs="+", type=int, default=[40, 63, 100])
    parser.add_argument("--here", action="store_true", help="learn in this process, and print nothing")
    options = parser.parse_args()
    for method, side in ((method, side) for method in options.methods for side in options.sides):
        if options.here:
            learn(method, side)
        else:
            time, memory = measured_command([sys.executable, __file__, "--here", "--methods", method, "--sides", side])
            print(f"{method}, m = {3 * side**3:,}: {time:.1f} s, {memory:.2f} GB", flush=True)
