"""Runs the tests' generator of whole programs for a range of seeds, and prints each one that goes wrong."""

import argparse
import contextlib
import functools
import logging
import os
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SEEDS_AT_ONCE = 90


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1, help="how many seeds to run")
    parser.add_argument("--patience", type=int, default=180, help="seconds after which a group of ranks has hung")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    sys.path[:0] = [str(ROOT), str(ROOT / "tests"), str(ROOT / "tests" / "values" / "metrics")]
    import programs
    from lightning.fabric.utilities import registry

    registry.entry_points = functools.cache(registry.entry_points)  # or a quarter of the time goes into this search
    logging.disable(logging.WARNING)
    seeds, wrong = range(arguments.first, arguments.first + arguments.count), 0
    for start in range(0, len(seeds), SEEDS_AT_ONCE):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            found = programs.failures(seeds[start : start + SEEDS_AT_ONCE], arguments.patience)
        for seed, problems in found.items():
            print(programs.draw(seed), *dict.fromkeys(problems), sep="\n  ")
        wrong += len(found)
        print(f"{wrong} of {min(start + SEEDS_AT_ONCE, len(seeds))} programs went wrong", flush=True)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
