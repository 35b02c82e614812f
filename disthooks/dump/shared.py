"""Modules of `comms` that `report` and `diff` share with it.

Importing `comms` imports torch, which those commands must work without. So a shared module
imports only the standard library, and is loaded here by its path.
"""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

_COMMS = Path(__file__).parents[2] / "comms"


@functools.cache
def load(name: str) -> ModuleType:
    """A separate copy of the module `comms.<name>`. Its classes and state are its own."""
    path = _COMMS.joinpath(*name.split(".")).with_suffix(".py")
    spec = importlib.util.spec_from_file_location(f"{__name__}.{name}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from comms import text
    from comms.agreement import plan as plan
    from comms.watch import late_ranks as lateness
else:
    plan, text, lateness = map(load, ("agreement.plan", "text", "watch.late_ranks"))

RankWaits, Waits, late_ranks = lateness.RankWaits, lateness.Waits, lateness.late_ranks
name_ranks = text.name_ranks
Entry = plan.Entry
