"""An op that hides a size from the compiler, which then cannot specialize a graph on its value."""

from typing import Any

import torch
from torch import Tensor

from comms import compat

# It has a namespace of its own, since each op of `comms` counts as communication.
_library = torch.library.Library("comms_sizes", "DEF")
_library.define("empty_rows(SymInt count) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])


def unknown_size(size: int | torch.SymInt) -> Any:
    """The same size, which the compiler treats as data-dependent if it is symbolic.

    PyTorch guards on whether a symbolic size is 0 or 1, and compiles again when that changes. Code
    on a data-dependent size is compiled for every value.
    """
    return size if isinstance(size, int) else torch.ops.comms_sizes.empty_rows(size).shape[0]


def _empty_rows(count: int) -> Tensor:
    return torch.empty((count, 0), dtype=torch.uint8, device="cpu")


_library.impl("empty_rows", _empty_rows, "CompositeExplicitAutograd")
torch.library.register_fake(
    "comms_sizes::empty_rows", lambda count: _empty_rows(compat.new_unknown_size()), lib=_library
)
