"""Finds the line of the user's code behind a collective, and the library that issued it."""

import functools
import os
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from comms import compat, frames
from comms.compat import autograd

_main_thread = threading.main_thread()
# By the start of a module's name. Any other frame of these packages only passes a call on.
_PLUMBING = ("comms", "disthooks", "torch", "typing_extensions", *sys.stdlib_module_names)
_PARTS_OF_TORCH = {
    "torch.nn.parallel.": "DDP",
    "torch.distributed.algorithms.join": "Join",
    "torch.distributed.algorithms.ddp_comm_hooks.": "DDP",
    "torch.distributed.fsdp._fully_shard.": "FSDP2",
    "torch.distributed.fsdp.": "FSDP",
    "torch.distributed.tensor.": "DTensor",
    "torch.distributed.pipelining.": "pipelining",
    "torch.distributed.checkpoint.": "a checkpoint",
    "torch.distributed.optim.": "the optimizer",
}
_libraries: dict[str, str | None] = {}  # by file: its library, "" for plumbing, None for the user's


class Source(NamedTuple):
    path: str = ""
    line: int = 0
    library: str = ""  # that issued the collective. It is empty where the line itself did.

    def __str__(self) -> str:
        """Like `train.py:40, in DDP`."""
        line = self.path and f"{os.path.basename(self.path)}:{self.line}"
        return ", ".join(filter(None, (line, self.library and f"in {self.library}")))


def caller() -> Source:
    """The innermost frame of the main module, or of any module that pip has not installed."""
    source = source_in(frames.outward_from(sys._getframe(1)))
    # On a GPU, a thread of autograd's runs the backward pass, while the script's waits for it.
    if not source.path and autograd.is_in_backward():
        return source_in(frames.of_thread(_main_thread), source.library)
    return source


def source_in(stack: Iterable[FrameType], innermost: str = "") -> Source:
    for frame in stack:
        if (path := frame.f_code.co_filename) not in _libraries:
            _libraries[path] = _library_of(str(frame.f_globals.get("__name__")), path)
        if (library := _libraries[path]) is None:
            return Source(path, frame.f_lineno, innermost)
        innermost = innermost or library
    return Source(library=innermost)


def _library_of(module: str, path: str) -> str | None:
    package = module.partition(".")[0]
    if package in _PLUMBING or path.startswith(compat.TORCH_FOLDER):
        return next(
            (name for start, name in _PARTS_OF_TORCH.items() if module.startswith(start)), ""
        )
    folders = (each for each in Path(path).parents if each.name == package)
    return package if any(_has_installed_packages(each.parent) for each in folders) else None


@functools.cache
def _has_installed_packages(folder: Path) -> bool:
    return any(folder.glob("*.dist-info"))
