"""Keeps a sharded model's whole gradients on their rank under `no_sync`, and sends them later.

Such a backward pass adds zeros to `.grad`. The next one outside `no_sync` sends the sum along with
its own gradient. If the script reads `.grad` before that, the sum is sent at once.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from comms import compat
from comms.compat import autograd
from comms.training.replicas.in_graph import Scatters
from comms.training.shards.layout import padded
from comms.training.shards.ops import scatter_gradient
from disthooks.parallel.sharded.directory import weight_of
from disthooks.parallel.sharded.weight import Weight, with_unsent


def _only_accumulates(parameter: Tensor) -> bool:
    """Whether the running backward pass adds the gradient to `.grad`, and shows it to nothing."""
    is_seen = autograd.tensor_hooks(parameter) or autograd.gradient_is_read_at_once(parameter)
    return autograd.is_plain_backward() and not is_seen and not torch.is_grad_enabled()


def _withhold(weight: Weight, gradient: Tensor) -> None:
    if weight.unsent is None:
        weight.unsent = gradient.clone(memory_format=torch.contiguous_format)
        with_unsent.add(weight)
    else:
        weight.unsent.add_(gradient)


def _with_withheld(weight: Weight, gradient: Tensor) -> Tensor:
    unsent = weight.take_unsent()
    return gradient if unsent is None else unsent.add_(gradient)


def scatter(parameter: Tensor, weight: Weight, gradient: Tensor) -> Tensor:
    """What uncompiled code does with this rank's gradient of a whole weight."""
    layout = weight.cut
    if layout.shape and not gradient.is_sparse and _only_accumulates(parameter):
        whole = padded(gradient, layout.rows * layout.size)
        if not weight.syncs:
            _withhold(weight, whole)
            return gradient.new_zeros(layout.shard_shape)
        gradient = _with_withheld(weight, whole)
    return scatter_gradient(gradient, weight.named_layout)


def decide(slots: Sequence[tuple[int, str]]) -> Scatters:
    """What one run of a backward graph does with the gradients of these arguments, by name."""
    leaves, scatters = autograd.leaves_of_running_node() if slots else {}, Scatters({}, {}, {})
    for slot, name in slots:
        parameter = leaves[slot].variable if slot in leaves else None
        weight = None if parameter is None else weight_of(parameter)
        if weight and parameter is not None and (weight.unsent is not None or not weight.syncs):
            if _only_accumulates(parameter) and not weight.syncs:
                scatters.withhold[slot] = functools.partial(_withhold, weight)
                continue
            if _only_accumulates(parameter):
                scatters.prepare[slot] = functools.partial(_with_withheld, weight)
        scatters.labels[slot] = weight.label if weight else name
    return scatters


def send_unsent(parameter: Tensor, gradient: Tensor | None) -> None:
    """Adds the average of what the ranks have withheld to `gradient`, the parameter's `.grad`."""
    if (weight := weight_of(parameter)) and (unsent := weight.take_unsent()) is not None:
        with torch.no_grad():
            mean = scatter_gradient(unsent, weight.named_layout)
            if gradient is not None:
                compat.local_part(gradient).add_(mean)


def drop_unsent(parameter: Tensor) -> None:
    if weight := weight_of(parameter):
        weight.take_unsent()
