"""Checks the options of the built-in passes."""

import difflib
import math
from collections.abc import Sequence

from disthooks.pass_base import Pass


def require_size(owner: Pass, option: str) -> None:
    size = getattr(owner, option)
    if size is not None and not (isinstance(size, int | float) and 0 <= size < math.inf):
        raise ValueError(f"{owner.name}: {option} must be a number, zero or more, not {size!r}")


def require_choice(owner: Pass, option: str, choices: Sequence[str]) -> None:
    if (given := getattr(owner, option)) not in (None, *choices):
        (nearest,) = difflib.get_close_matches(str(given), choices, n=1, cutoff=0)
        raise ValueError(f"{owner.name}: unknown {option} {given!r}; did you mean {nearest!r}?")
