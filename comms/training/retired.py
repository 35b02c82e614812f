"""Ops that `data_parallel` of release 0.1 put into graphs. Stored programs and dumps name them.

They now leave a gradient as it is, and whatever reaches a parameter is averaged from there.
"""

import torch
from torch import Tensor

from comms.dispatch.ops import define, library


def _laid_out(gradient: Tensor, name: str, group: str, order: list[int], _: object) -> Tensor:
    return torch.empty_permuted(gradient.shape, order, dtype=gradient.dtype, device=gradient.device)


library.define("parameter(Tensor(a) parameter, str name, str group, bool accumulates) -> Tensor(a)")
library.impl("parameter", lambda weight, *_: weight.view_as(weight), "CompositeImplicitAutograd")
define(
    "gradient_of(Tensor gradient, str name, str group, int[] order, Tensor? parameter) -> Tensor",
    lambda gradient, *rest: _laid_out(gradient, *rest).copy_(gradient),
    _laid_out,
)
ADD_ACCUMULATED = define(
    "add_accumulated(Tensor gradient, Tensor parameter) -> Tensor",
    lambda gradient, parameter: torch.empty_like(parameter).copy_(gradient),
    lambda gradient, parameter: torch.empty_like(parameter),
)
define("mark_averaged(Tensor[] gradients) -> ()", lambda _: None, lambda _: None)
