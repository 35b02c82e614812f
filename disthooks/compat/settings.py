"""Reads and changes the compiler's settings."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from disthooks.compat.private_inductor import config


def is_on(option: str) -> bool:
    """Whether the graph being compiled has this option of Inductor's. They come and go."""
    with contextlib.suppress(AttributeError):
        return operator.attrgetter(option)(config) not in (False, "none")
    return False


@contextlib.contextmanager
def configured(module: Any, **values: Any) -> Iterator[None]:
    """Like `module.patch`, but a setting that followed its default does so again afterwards."""
    revert = module._make_closure_patcher(**values)()
    try:
        yield
    finally:
        revert()
