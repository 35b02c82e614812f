"""The run time of `data_parallel`: sees to it that every gradient ends up averaged.

A hooked backward graph averages the gradients that it computes, and says so. Any other gradient
that reaches a parameter (from eager code, under `no_sync`, or from a use outside the model) is
averaged when the backward pass ends, or on arrival if an optimizer steps inside that pass.
"""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from comms import compat, eager
from comms.ops import define, library
from comms.roster import Roster

_BUCKET_BYTES = 32 << 20  # bounds the copy that averaging takes
# By address. Holding the tensor also stops autograd from adding into it in place.
_averaged: dict[int, Tensor] = {}
_replicas: "weakref.WeakSet[Replica]" = weakref.WeakSet()
_backward = -1


class Replica:
    """One model's parameters on this rank."""

    def __init__(self, model: torch.nn.Module, group: dist.ProcessGroup) -> None:
        self.syncing = True
        self.accumulates = False  # once true, graphs add in what `no_sync` left in `.grad`
        self.group_name: str = group.group_name
        self.roster = Roster(model, functools.partial(_on_gradient, weakref.ref(self)))
        self.parameters = self.roster.parameters
        self._local: set[str] = set()  # whose `.grad` holds something not yet averaged
        self._by_address: dict[int, str] = {}
        self._backward = -1
        _replicas.add(self)

    def note(self, name: str | None, gradient: Tensor) -> Tensor | None:
        """The hook of a parameter, which has no name if it joined the model too late."""
        if self._backward != (backward := _enter_backward()):
            self._backward = backward
            compat.after_backward(self._finish)
        if name is None:
            self.roster.check()
            return None
        if gradient.is_sparse:
            raise TypeError(f"data_parallel cannot average the sparse gradient of {name}")
        is_local = _averaged.pop(compat.local_part(gradient).data_ptr(), None) is None
        parameter = self.parameters[name]
        if not (self.syncing and compat.gradient_is_read_at_once(parameter)):
            if is_local:
                self._local.add(name)
            return None
        if name in self._local and parameter.grad is not None:
            self._average({name: compat.local_part(parameter.grad)})
        self._local.discard(name)
        if is_local:
            gradient = gradient.clone()
            self._average({name: compat.local_part(gradient)})
        return gradient

    def take(self, address: int) -> Tensor | None:
        """The `.grad` of the parameter at `address`, which the caller will average and zero.

        None unless autograd is about to add the average straight back into it.
        """
        name = self._by_address.get(address)
        if name is None or _address(self.parameters[name]) != address:
            self._by_address = {_address(p): name for name, p in self.parameters.items()}
            name = self._by_address.get(address)
        if name is None or not compat.only_accumulates(self.parameters[name]):
            return None
        self._local.discard(name)
        gradient = self.parameters[name].grad
        return None if gradient is None else compat.local_part(gradient)

    def _finish(self) -> None:
        _averaged.clear()
        self.roster.check()
        if not self.syncing or not self._local:
            return
        buckets: dict[tuple[torch.dtype, torch.device, int], dict[str, Tensor]] = {}
        offset = 0
        for name, parameter in self.parameters.items():
            if name in self._local and parameter.grad is not None:
                gradient = compat.local_part(parameter.grad)
                key = (gradient.dtype, gradient.device, offset // _BUCKET_BYTES)
                buckets.setdefault(key, {})[name] = gradient
                offset += gradient.nbytes
        self._local.clear()
        for bucket in buckets.values():
            self._average(bucket)

    @torch.no_grad()
    def _average(self, bucket: dict[str, Tensor]) -> None:
        inputs = [gradient.contiguous() for gradient in bucket.values()]
        group = compat.group_named(self.group_name)
        call = eager.call_for(inputs[0], "avg", group, None, tuple(bucket))
        means = call.pending(inputs, overwrite=True).result()
        for gradient, mean in zip(bucket.values(), means, strict=True):
            gradient.copy_(mean)


def _on_gradient(
    replica: "weakref.ref[Replica]", name: str | None, gradient: Tensor | None
) -> Tensor | None:
    alive = replica()
    return alive.note(name, gradient) if alive and gradient is not None else None


def watch_all() -> None:
    for replica in _replicas:
        replica.roster.refresh()


def _enter_backward() -> int:
    """The running backward pass. Compiled code calls this before any parameter's hook is due."""
    global _backward
    if (backward := compat.backward_id()) < 0:
        raise RuntimeError(
            "data_parallel needs autograd to run the backward pass, but it was traced into a "
            "graph: turn off Dynamo's compiled_autograd and trace_autograd_ops"
        )
    if backward != _backward:
        _backward = backward
        watch_all()
    return backward


def _address(parameter: Tensor) -> int:
    return compat.local_part(parameter).data_ptr()


def _laid_out_like(gradient: Tensor, order: list[int]) -> Tensor:
    return torch.empty_permuted(gradient.shape, order, dtype=gradient.dtype, device=gradient.device)


def _label(
    gradient: Tensor, name: str, group: str, order: list[int], parameter: Tensor | None
) -> Tensor:
    _enter_backward()
    return _laid_out_like(gradient, order).copy_(gradient)


def _add_accumulated(gradient: Tensor, parameter: Tensor) -> Tensor:
    for replica in _replicas:
        if replica.accumulates and (earlier := replica.take(parameter.data_ptr())) is not None:
            total = torch.add(gradient, earlier, out=torch.empty_like(parameter))
            earlier.zero_()
            return total
    return torch.empty_like(parameter).copy_(gradient)


def _mark_averaged(gradients: list[Tensor]) -> None:
    _enter_backward()
    compat.after_backward(_averaged.clear)  # No parameter's hook may fire, as in `autograd.grad`.
    _averaged.update((gradient.data_ptr(), gradient) for gradient in gradients)


class _Labelled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, name: str, group: str, accumulates: bool) -> Tensor:
        order = sorted(range(parameter.dim()), key=lambda dim: -parameter.stride()[dim])
        ctx.label = (name, group, list(range(len(order))) if parameter.is_contiguous() else order)
        ctx.save_for_backward(parameter if accumulates else None)
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return LABEL(gradient, *ctx.label, *ctx.saved_tensors), None, None, None


def _parameter(parameter: Tensor, name: str, group: str, accumulates: bool) -> Tensor:
    # There, a gradient may be the program's own, to stay local. Any that reaches `.grad` is
    # averaged when the backward pass ends, or on arrival if an optimizer steps inside that pass.
    if compat.inside_torch_func():
        return parameter.view_as(parameter)
    labelled: Tensor = _Labelled.apply(parameter, name, group, accumulates)
    return labelled


# Nothing in the forward graph; puts a `gradient_of` in the backward graph.
library.define("parameter(Tensor(a) parameter, str name, str group, bool accumulates) -> Tensor(a)")
library.impl("parameter", _parameter, "CompositeImplicitAutograd")
# The runner turns this label into an all-reduce. Without hooks it is a copy.
library.define(
    "gradient_of(Tensor gradient, str name, str group, int[] order, Tensor? parameter) -> Tensor"
)
library.impl("gradient_of", _label, "CompositeExplicitAutograd")
torch.library.register_fake(
    "comms::gradient_of", lambda g, name, group, order, p: _laid_out_like(g, order), lib=library
)
LABEL = torch.ops.comms.gradient_of.default
ADD_ACCUMULATED = define(
    "add_accumulated(Tensor gradient, Tensor parameter) -> Tensor",
    _add_accumulated,
    lambda gradient, parameter: torch.empty_like(parameter),
    torch.Tag.cudagraph_unsafe,
    torch.Tag.flexible_layout,
)
MARK_AVERAGED = define(
    "mark_averaged(Tensor[] gradients) -> ()",
    _mark_averaged,
    lambda gradients: None,
    torch.Tag.cudagraph_unsafe,
)
