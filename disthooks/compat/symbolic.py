"""What can be known of symbolic sizes and strides."""

import contextlib
import math
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true

from disthooks.compat import private, tracing


def can_be_multiple(size: int | torch.SymInt, divisor: int) -> bool:
    """Whether `divisor` divides the size, or the size depends on data and so it may.

    It adds a guard only where the answer differs between the sizes that the graph serves.
    """
    if isinstance(size, int):
        return size % divisor == 0
    if _is_always_multiple(size.node.expr, divisor):
        return True
    if size.node.hint is None:
        return not statically_known_true(size % divisor != 0)
    return bool(size % divisor == 0)


def _is_always_multiple(expression: Any, divisor: int) -> bool:
    """PyTorch cannot prove this of a size that is padded, as in `n + -n % divisor`."""
    terms = _congruent(expression, divisor).expand().as_coefficients_dict()
    return all(factor.is_Integer and factor % divisor == 0 for factor in terms.values())


def _congruent(expression: Any, divisor: int) -> Any:
    """A simpler expression that leaves the same remainder."""
    name, arguments = type(expression).__name__, expression.args
    if expression.is_Add or expression.is_Mul:
        combine = sum if expression.is_Add else math.prod
        is_whole = all(each.is_integer for each in arguments)
        return combine(_congruent(each, divisor) for each in arguments) if is_whole else expression
    if name in ("Mod", "PythonMod") and _is_always_multiple(arguments[1], divisor):
        return _congruent(arguments[0], divisor)
    if name in ("Min", "Max") and all(_is_always_multiple(each, divisor) for each in arguments):
        return expression * 0
    return expression


def without_guards(fake: Any) -> contextlib.AbstractContextManager[None]:
    """For ops whose results have one layout at all sizes. PyTorch asks whether a size is 0 or 1."""
    shapes = getattr(getattr(fake, "fake_mode", None), "shape_env", None)
    return shapes.suppress_guards() if shapes else contextlib.nullcontext()


def guards_of(graph: Graph) -> list[Any]:
    """The list in which the graph's compilation collects its guards on sizes."""
    shapes = getattr(tracing.fake_mode_of(graph), "shape_env", None)
    return shapes.guards if shapes else []


def note_sizes_are_not_negative(fake: Any) -> None:
    """PyTorch cannot tell that of a difference of data-dependent sizes, and some ops ask."""
    for size in fake.shape if isinstance(fake, torch.Tensor) else ():
        if tracing.has_unbacked_symbols(size) and not statically_known_true(size >= 0):
            private.check(size >= 0)


def is_surely_contiguous(fake: torch.Tensor) -> bool:
    """Adds no guard."""
    expected: list[Any] = [1, 1]  # PyTorch may count an empty dimension as one of length 1.
    for size, stride in zip(fake.shape[::-1], fake.stride()[::-1], strict=True):
        if not any(map(statically_known_true, [size == 1, *(stride == n for n in expected)])):
            return False
        expected = [expected[0] * size, expected[1] * torch.sym_max(size, 1)]
    return True
