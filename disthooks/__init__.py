"""The pass manager that torch.compile lacks for distributed jobs.

Names load on first use, so that the command line can answer without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from comms import PeerError, RankMismatchError, init_comms
    from disthooks import instruments, passes, testing
    from disthooks.context import PassContext
    from disthooks.errors import PassError
    from disthooks.graph.collectives import Collective, Part
    from disthooks.instruments import Instrument, PassInfo
    from disthooks.parallel.pass_state import PassState
    from disthooks.parallel.wrap import data_parallel
    from disthooks.pass_base import Pass
    from disthooks.registry import HookRegistry

__all__ = [
    "Collective",
    "HookRegistry",
    "Instrument",
    "Part",
    "Pass",
    "PassContext",
    "PassError",
    "PassInfo",
    "PassState",
    "PeerError",
    "RankMismatchError",
    "data_parallel",
    "init_comms",
    "instruments",
    "passes",
    "testing",
]

_HOMES = {
    "Collective": "disthooks.graph.collectives",
    "HookRegistry": "disthooks.registry",
    "Instrument": "disthooks.instruments",
    "Part": "disthooks.graph.collectives",
    "Pass": "disthooks.pass_base",
    "PassContext": "disthooks.context",
    "PassError": "disthooks.errors",
    "PassInfo": "disthooks.instruments",
    "PassState": "disthooks.parallel.pass_state",
    "PeerError": "comms",
    "RankMismatchError": "comms",
    "data_parallel": "disthooks.parallel.wrap",
    "init_comms": "comms",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(importlib.import_module(_HOMES[name]), name)
        if name in __all__:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
