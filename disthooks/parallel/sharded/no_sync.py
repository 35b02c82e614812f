"""Keeps a sharded model's whole gradients on their rank under `no_sync`, and sends them later.

Such a backward pass adds zeros to `.grad`. The next one outside `no_sync` sends the sum along with
its own gradient. If the script reads `.grad` before that, the sum is sent at once.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from comms import compat
from comms.compat import autograd
from comms.training.replicas.in_graph import Scatters
from comms.training.shards.layout import padded
from comms.training.shards.ops import scatter_gradient
from disthooks.parallel.sharded.directory import weight_of
from disthooks.parallel.sharded.weight import Weight

_UNSENT = "_unsent_gradient"  # an attribute of the parameter


class _Unsent(NamedTuple):
    total: Tensor  # this rank's whole gradients, padded for the reduce-scatter
    layout: str


def has_unsent(tensor: Tensor) -> bool:
    """A gathered weight shares its parameter's attributes, but is no leaf."""
    return _UNSENT in vars(tensor) and tensor.is_leaf


def _only_accumulates(parameter: Tensor) -> bool:
    """Whether the running backward pass adds the gradient to `.grad`, and shows it to nothing."""
    is_seen = autograd.tensor_hooks(parameter) or autograd.gradient_is_read_at_once(parameter)
    is_plain = autograd.is_plain_backward() and not torch.is_grad_enabled()
    return is_plain and isinstance(parameter, nn.Parameter) and not is_seen


def _withhold(parameter: Tensor, weight: Weight, gradient: Tensor) -> None:
    if unsent := vars(parameter).get(_UNSENT):
        unsent.total.add_(gradient)
    else:
        total = gradient.clone(memory_format=torch.contiguous_format)
        vars(parameter)[_UNSENT] = _Unsent(total, weight.named_layout)


def _with_unsent(parameter: Tensor, gradient: Tensor) -> Tensor:
    unsent: _Unsent | None = vars(parameter).pop(_UNSENT, None)
    return unsent.total.add_(gradient) if unsent else gradient


def scatter(parameter: Tensor, weight: Weight, gradient: Tensor) -> Tensor:
    """What uncompiled code does with this rank's gradient of a whole weight."""
    layout = weight.cut
    if layout.shape and not gradient.is_sparse and _only_accumulates(parameter):
        whole = padded(gradient, layout.rows * layout.size)
        if not weight.syncs:
            _withhold(parameter, weight, whole)
            return gradient.new_zeros(layout.shard_shape)
        gradient = _with_unsent(parameter, whole)
    return scatter_gradient(gradient, weight.named_layout)


def decide(slots: Sequence[tuple[int, str]]) -> Scatters:
    """What one run of a backward graph does with the gradients of these arguments, by name."""
    leaves, scatters = autograd.leaves_of_running_node() if slots else {}, Scatters({}, {}, {})
    for slot, name in slots:
        parameter: Any = leaves[slot].variable if slot in leaves else None
        weight = None if parameter is None else weight_of(parameter)
        if weight and not weight.syncs and _only_accumulates(parameter):
            scatters.withhold[slot] = functools.partial(_withhold, parameter, weight)
            continue
        if weight and has_unsent(parameter) and _only_accumulates(parameter):
            scatters.prepare[slot] = functools.partial(_with_unsent, parameter)
        scatters.labels[slot] = weight.label if weight else name
    return scatters


@torch.no_grad()
def send_unsent(parameter: Tensor, gradient: Tensor | None) -> None:
    """Adds the average of what the ranks have withheld to `gradient`, the parameter's `.grad`."""
    mean = scatter_gradient(*vars(parameter).pop(_UNSENT))
    if gradient is not None:
        compat.local_part(gradient).add_(mean)


def drop_unsent(parameter: Tensor) -> None:
    del vars(parameter)[_UNSENT]
