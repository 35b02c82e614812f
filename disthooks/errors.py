"""Errors of the compile-time side."""

import difflib
from collections.abc import Iterable

HIDDEN_COLLECTIVES = (
    "Passes see those of DTensor and disthooks.data_parallel, and synchronous torch.distributed "
    "calls, in compiled code. DDP, FSDP2 and async_op=True communicate outside the graphs. The "
    "first two get the transports and codecs only if they are attached, by `disthooks run` or by "
    "hooks.attach(model)."
)


class PassError(RuntimeError):
    """A pass raised, or left a broken graph."""


class BadInput(Exception):
    """The command line was given something that it cannot use. It exits with status 2."""


def unknown(what: str, name: str, known: Iterable[str]) -> ValueError:
    choices = sorted(known)
    if near := difflib.get_close_matches(name, choices, n=1, cutoff=0.5):
        return ValueError(f"unknown {what} {name!r}; did you mean {near[0]!r}?")
    return ValueError(f"unknown {what} {name!r}; there is {', '.join(choices) or 'none'}")
