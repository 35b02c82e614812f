"""Runs each architecture in each way, in processes of its own, and prints what came of it."""

import time

from disthooks.testing import run_ranks
from tests.compat.architectures import ARCHITECTURES
from tests.compat.compare import OURS, RANKS, WAYS, compare

TIMEOUT = 900  # seconds for one architecture in one way
ROW = "{:<18} {:<16} {:<7} {:<14} {:<14} {:<14} {:<14} {:>7}"


def attempt(name, way):
    """A cell of the table, and the error if there was one."""
    try:
        graphs = max(run_ranks(compare, RANKS, name, way, timeout=TIMEOUT))
    except Exception as error:
        return "FAILS", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return (f"ok, {graphs} graph{'s' * (graphs > 1)}" if graphs else "ok"), None


def report(names):
    """Returns the exit status. A model that fails eagerly tests nothing, so it counts too."""
    print(ROW.format("architecture", "kind", *WAYS, "seconds"), flush=True)
    passed = {way: set() for way in WAYS}
    for name in names:
        started = time.monotonic()
        results = {way: attempt(name, way) for way in WAYS}
        cells = [cell for cell, _ in results.values()]
        print(ROW.format(name, ARCHITECTURES[name].kind, *cells, round(time.monotonic() - started)))
        for way, (_, error) in results.items():
            if error:
                print(f"  {way}: {error}")
            else:
                passed[way].add(name)
        print(end="", flush=True)
    stock = passed["stock"]
    print(f"Of {len(names)} architectures, stock torch.compile handles {len(stock)}.")
    for way in OURS:
        ours = passed[way]
        print(f"{way} handles {len(stock & ours)} of those, and {len(ours - stock)} more.")
    return int(any(stock - passed[way] for way in OURS) or bool(set(names) - passed["eager"]))
