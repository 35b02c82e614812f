"""Which hooks are installed, on each thread and for the whole process."""

import threading

from comms.compat import autograd
from disthooks.driver.snapshot import Snapshot


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.stack: list[Snapshot] = []  # the innermost last


thread = _ThisThread()
everywhere: Snapshot | None = None  # the hooks under all stacks
by_thread: dict[int, Snapshot] = {}  # each thread's stack as one, the latest to change last


def combine() -> Snapshot | None:
    """Joins this thread's stack into one snapshot. Call it after each change."""
    hooks = everywhere
    for inner in thread.stack:
        hooks = inner.inside(hooks)
    by_thread.pop(threading.get_ident(), None)
    if hooks and thread.stack:
        by_thread[threading.get_ident()] = hooks
    return hooks


def here() -> Snapshot | None:
    """The hooks for what this thread compiles.

    On a GPU, autograd runs backward passes on threads of its own, which install nothing. What
    compiles there, as under reentrant checkpointing, gets the hooks that were installed last.
    """
    if thread.stack:
        return by_thread[threading.get_ident()]
    others = list(by_thread.values())
    return others[-1] if others and autograd.backward_id() >= 0 else everywhere
