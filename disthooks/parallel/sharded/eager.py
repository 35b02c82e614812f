"""How code that is not compiled reads sharded weights.

A weight is gathered once for a module's call, however often that reads it. So a loop whose length
differs between the ranks, as over experts, runs the same collectives on all.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from comms import compat
from comms.compat import autograd
from comms.shapes import as_bytes
from comms.training.checksums import partial_sums
from comms.training.shards import kept
from comms.training.shards.ops import GATHER, warn_that_it_is_kept
from disthooks.compat import dtensors, tracing
from disthooks.parallel.sharded import grad, no_sync
from disthooks.parallel.sharded.directory import sharded_in
from disthooks.parallel.sharded.weight import Weight


def written(name: str) -> RuntimeError:
    return RuntimeError(
        f"the forward pass changes the values, hooks or requires_grad of {name}. data_parallel has "
        "sharded it, so that would reach only a gathered copy. Make the change outside the forward "
        "pass, or keep the tensor in a buffer"
    )


class _Read(NamedTuple):
    weight: Weight
    parameter: DTensor
    gathered: Tensor
    whole: Tensor  # what the module gets: `gathered`, or a DTensor of it
    state: object  # of both, when they were new
    writes: int  # to the parameter, by then
    shard_sums: Tensor | None  # for a read between calls, to show the writes that no version does
    sums: Tensor | None  # of this rank's rows of a kept copy, which may differ from the shard


def _state(tensor: Tensor) -> object:
    layout = compat.local_part(tensor).data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return (
        compat.writes_to(tensor),
        layout,
        tensor.requires_grad,
        len(autograd.tensor_hooks(tensor)),
    )


Reads = dict[int, _Read]  # by the id of the parameter


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.calls: list[Reads] = []  # the outermost first
        self.differences: list[tuple[Weight, DTensor, Tensor]] = []
        self.recomputed: Reads = {}  # what a checkpoint reads again, outside any call
        self.recomputing: object = None  # the autograd node for which it does
        self.between_calls: Reads = {}  # what a loss reads, say


_this_thread = _ThreadState()
# For the memory of each gathered weight: a function that raises if the parameter has changed since.
_checks: weakref.WeakKeyDictionary[Any, Callable[[], None]] = weakref.WeakKeyDictionary()


def is_in_forward() -> bool:
    """Whether a forward pass is running, or a checkpoint is repeating one in backward."""
    return bool(_this_thread.calls) or (torch.is_grad_enabled() and autograd.is_in_backward_node())


@compat.without_dynamo
def refresh_if_outermost(module: Any) -> None:
    """Starts the gathers of the module's kept weights, as the script calls that module.

    A checkpoint that repeats a call in backward gets the weights of the forward pass.
    """
    if _this_thread.calls or autograd.is_in_backward() or tracing.compilation() is not None:
        return
    with dtensors.without_overrides(), tracing.unobserved():
        shards = {
            weight: kept.Shard(compat.local_part(parameter), weight.cut)
            for each in module.modules()
            for parameter, weight in sharded_in(each)
            if weight.is_kept
        }
        kept.refresh(shard for shard in shards.values() if not shard.values.is_meta)


@compat.without_dynamo
def enter() -> None:
    if not _this_thread.calls:
        _this_thread.differences.clear()
        reads, _this_thread.between_calls = _this_thread.between_calls, {}
        for each in reads.values():
            _require_unwritten(each)
    _this_thread.calls.append({})


@compat.without_dynamo
def leave(module: Any, returned: bool) -> None:
    """Raises if the call has written to a weight, which the next call would not see."""
    reads = _this_thread.calls.pop()
    compat.drop_cached_weights(module)
    if returned and (reads or _this_thread.differences):
        with tracing.unobserved():
            _check(reads)
    if returned and _checks:
        _check_kept(module)


def _check_kept(module: Any) -> None:
    """Raises if the module keeps a gathered weight whose parameter has changed since."""
    for item in (*vars(module).values(), *module.buffers(recurse=False)):
        if type(item) in (Tensor, grad.Gathered) and tracing.has_storage(item):
            _checks.get(item.untyped_storage(), lambda: None)()


def _check(reads: Reads) -> None:
    for each in reads.values():
        _require_unwritten(each)
        weight, parameter, gathered, sums = each.weight, each.parameter, each.gathered, each.sums
        # A write through `.data` shows only in the values.
        if sums is None:
            copy, shard = weight.own_rows(gathered.detach()), compat.local_part(parameter).detach()
            differs = (as_bytes(copy) != as_bytes(shard.contiguous())).any()
        else:
            differs = (_sums(weight, gathered) != sums).any()
        _this_thread.differences.append((weight, parameter, differs))
    if not _this_thread.calls:  # Only once a forward pass, since it waits for a GPU.
        differences, _this_thread.differences = _this_thread.differences, []
        if changed := [
            (weight, parameter) for weight, parameter, differs in differences if differs
        ]:
            forget_reads(parameter for _, parameter in changed)
            raise written(changed[0][0].name)


def _require_unwritten(read: _Read) -> None:
    if (_state(read.gathered), _state(read.whole)) != read.state:
        forget_reads([read.parameter])
        raise written(read.weight.name)


def _shard_sums(parameter: Tensor) -> Tensor:
    return partial_sums(compat.local_part(parameter).detach().contiguous())


def _sums(weight: Weight, gathered: Tensor) -> Tensor:
    return partial_sums(weight.own_rows(gathered.detach()))


def forget_reads(parameters: Iterable[Tensor]) -> None:
    """Has these gathered again, since something has written to their whole copies."""
    _this_thread.between_calls.clear()
    for parameter in parameters:
        kept.distrust(compat.local_part(parameter))


@compat.without_dynamo
def read(parameter: DTensor, weight: Weight) -> Tensor:
    """The whole weight in a forward pass. Elsewhere, as in an initializer, the parameter."""
    return read_whole(parameter, weight) if is_in_forward() else parameter


@compat.without_dynamo
def read_whole(parameter: Any, weight: Weight) -> Tensor:
    scopes, trains = _scopes(parameter), torch.is_grad_enabled()
    # It may be read under `no_grad`, and used outside.
    with tracing.unobserved(), torch.enable_grad():
        known = next((each[id(parameter)] for each in scopes if id(parameter) in each), None)
        if known is None:
            is_between_calls = scopes[-1] is _this_thread.between_calls
            if weight.is_kept and is_between_calls:
                kept.refresh([kept.Shard(compat.local_part(parameter), weight.cut)])
            known = scopes[-1][id(parameter)] = _gather(parameter, weight, is_between_calls)
        if trains and not weight.is_kept:
            warn_that_it_is_kept(known.gathered, weight.mesh.size(0))
    return known.whole


def _scopes(parameter: Tensor) -> list[Reads]:
    """The tables in which a read of the parameter may stand. A new one goes into the last."""
    if is_in_forward():
        return _this_thread.calls or [_recomputed()]
    reads = _this_thread.between_calls
    if (known := reads.get(id(parameter))) and (
        known.writes != compat.writes_to(parameter)
        or known.gathered.requires_grad != parameter.requires_grad
        or (known.shard_sums is not None and not known.shard_sums.equal(_shard_sums(parameter)))
    ):
        del reads[id(parameter)]
    return [reads]


def _recomputed() -> Reads:
    if _this_thread.recomputing is not (node := autograd.running_node()):
        _this_thread.recomputing, _this_thread.recomputed = node, {}
        autograd.after_backward(_this_thread.recomputed.clear)
    return _this_thread.recomputed


class _Gather(torch.autograd.Function):
    """Unlike the ops of a graph, this knows the parameter, and so can follow `no_sync`."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, owners: Callable[[], tuple[Tensor, Weight]]) -> Any:
        ctx.owners, ctx.reads = owners, _this_thread.between_calls
        parameter, weight = owners()
        if weight.is_kept and not shard.is_meta:
            return kept.read(compat.local_part(parameter), weight.cut, "", "")
        return GATHER(shard, weight.named_layout)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        parameter, weight = ctx.owners()
        ctx.reads.pop(id(parameter), None)
        return no_sync.scatter(parameter, weight, gradient), None


def _gather(parameter: DTensor, weight: Weight, is_between_calls: bool) -> _Read:
    if torch.compiler.is_exporting():
        raise RuntimeError("a model that data_parallel has sharded exports only with strict=True")
    gathered: Tensor = _Gather.apply(parameter.to_local(), lambda: (parameter, weight))
    writes = compat.writes_to(parameter)
    check = functools.partial(_require_fresh, parameter, weight, writes)
    if not weight.is_kept:  # A kept copy always has the latest values.
        _checks[gathered.untyped_storage()] = check
    if gathered.requires_grad:
        gathered.register_hook(check)
    else:  # It takes no hook, so autograd itself must see a write to the parameter.
        gathered = dtensors.with_counter_of(parameter, gathered)
    whole = weight.as_read(gathered)
    whole.grad = grad.stock.__get__(parameter)
    whole.__dict__ = vars(parameter)  # With this, it also counts as an `nn.Parameter`.
    if whole is gathered:
        whole.__class__ = grad.Gathered
    sums = _sums(weight, gathered) if weight.is_kept else None
    shard_sums = _shard_sums(parameter) if is_between_calls else None
    state = _state(gathered), _state(whole)
    return _Read(weight, parameter, gathered, whole, state, writes, shard_sums, sums)


def _require_fresh(parameter: Tensor, weight: Weight, writes: int, gradient: object = None) -> None:
    if compat.writes_to(parameter) != writes:
        raise RuntimeError(
            f"{weight.name} has been modified by an inplace operation since the forward pass "
            "gathered it. Change a sharded weight only after the backward pass. A module must read "
            "its weights in each step, and cannot keep one from an earlier step"
        )
