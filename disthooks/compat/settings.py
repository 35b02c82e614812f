"""Reads and changes the compiler's settings."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from disthooks.compat.private_inductor import config

# Inductor's options that work on collectives, each with our pass that does the same job.
_COLLECTIVE_OPTIONS = {
    "bucket_all_reduces_fx": "bucket",
    "bucket_all_gathers_fx": "bucket",
    "bucket_reduce_scatters_fx": "bucket",
    "aten_distributed_optimizations.enable_overlap_scheduling": "overlap",
    "reorder_for_compute_comm_overlap": "overlap",
}


def collective_options() -> dict[str, str]:
    """Those that are on for the graph being compiled."""
    found = {}
    for option, ours in _COLLECTIVE_OPTIONS.items():
        with contextlib.suppress(AttributeError):  # Options come and go between versions.
            if operator.attrgetter(option)(config) not in (False, "none"):
                found[option] = ours
    return found


@contextlib.contextmanager
def configured(module: Any, **values: Any) -> Iterator[None]:
    """Like `module.patch`, but a setting that followed its default does so again afterwards."""
    revert = module._make_closure_patcher(**values)()
    try:
        yield
    finally:
        revert()
