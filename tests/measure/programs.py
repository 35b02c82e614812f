"""Many random programs against eager: `python -m tests.measure.programs [COUNT] [COMPILED]`."""

import sys

from disthooks.testing import run_ranks
from tests import programs


def main(count=2000, compiled=0):
    for size in (2, 3):
        for inductor, total in ((False, count), (True, compiled)):
            seeds = range(size * 10**6, size * 10**6 + total // 2)
            if not seeds:
                continue
            by_rank = run_ranks(programs.check, size, seeds, inductor, timeout=7200)
            counts = dict(programs.assert_passes_fired(by_rank))
            how = "compiled by Inductor" if inductor else "run node by node"
            print(
                f"{len(seeds)} programs on {size} ranks, {how}: equal to eager; {counts}",
                flush=True,
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
