"""How code that is not compiled reads sharded weights.

A weight is gathered once for a module's call, however often that reads it. So a loop whose length
differs between the ranks, as over experts, runs the same collectives on all.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from comms import compat
from comms.compat import autograd
from comms.shapes import as_bytes
from comms.training.shards import GATHER, warn_that_it_is_kept
from disthooks.compat import dtensors, tracing
from disthooks.parallel.sharded.weight import Weight

_stock_grad: Any = Tensor.grad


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
        self.differences: list[tuple[str, Tensor]] = []
        self.recomputed: Reads = {}  # what a checkpoint reads again, outside any call
        self.recomputing: object = None  # the autograd node for which it does


_this_thread = _ThreadState()
# For the memory of each gathered weight: a function that raises if the parameter has changed since.
_checks: weakref.WeakKeyDictionary[Any, Callable[[], None]] = weakref.WeakKeyDictionary()


def is_in_forward() -> bool:
    """Whether a forward pass is running, or a checkpoint is repeating one in backward."""
    return bool(_this_thread.calls) or (torch.is_grad_enabled() and autograd.is_in_backward_node())


@compat.without_dynamo
def enter() -> None:
    if not _this_thread.calls:
        _this_thread.differences.clear()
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
        if type(item) in (Tensor, _Gathered) and tracing.has_storage(item):
            _checks.get(item.untyped_storage(), lambda: None)()


def _check(reads: Reads) -> None:
    for weight, parameter, gathered, whole, state in reads.values():
        if (_state(gathered), _state(whole)) != state:
            raise written(weight.name)
        # A write through `.data` shows only in the values.
        copy, shard = weight.own_rows(gathered.detach()), compat.local_part(parameter).detach()
        differs = (as_bytes(copy) != as_bytes(shard.contiguous())).any()
        _this_thread.differences.append((weight.name, differs))
    if not _this_thread.calls:  # Only once a forward pass, since it waits for a GPU.
        for name, differs in _this_thread.differences:
            if differs:
                raise written(name)


@compat.without_dynamo
def read(parameter: DTensor, weight: Weight) -> Tensor:
    """The whole weight in a forward pass. Elsewhere, as in an initializer, the parameter."""
    if not is_in_forward():
        return parameter
    scopes, trains = _this_thread.calls or [_recomputed()], torch.is_grad_enabled()
    # It may be read under `no_grad`, and used outside.
    with tracing.unobserved(), torch.enable_grad():
        known = next((each[id(parameter)] for each in scopes if id(parameter) in each), None)
        if known is None:
            known = scopes[-1][id(parameter)] = _gather(parameter, weight)
        if trains:
            warn_that_it_is_kept(known.gathered, weight.mesh.size(0))
    return known.whole


def _recomputed() -> Reads:
    if _this_thread.recomputing is not (node := autograd.running_node()):
        _this_thread.recomputing, _this_thread.recomputed = node, {}
        autograd.after_backward(_this_thread.recomputed.clear)
    return _this_thread.recomputed


def _gather(parameter: DTensor, weight: Weight) -> _Read:
    if torch.compiler.is_exporting():
        raise RuntimeError("a model that data_parallel has sharded exports only with strict=True")
    gathered: Tensor = GATHER(parameter.to_local(), weight.named_layout)
    check = functools.partial(_require_fresh, parameter, weight, compat.writes_to(parameter))
    _checks[gathered.untyped_storage()] = check
    if gathered.requires_grad:
        gathered.register_hook(check)
    else:  # It takes no hook, so autograd itself must see a write to the parameter.
        gathered = dtensors.with_counter_of(parameter, gathered)
    whole = weight.as_read(gathered)
    whole.grad = parameter.grad
    whole.__dict__ = vars(parameter)  # With this, it also counts as an `nn.Parameter`.
    if whole is gathered:
        whole.__class__ = _Gathered
    return _Read(weight, parameter, gathered, whole, (_state(gathered), _state(whole)))


def _set_gradient(tensor: Tensor, gradient: Tensor | None) -> None:
    if isinstance(tensor, _Gathered) or (isinstance(tensor, nn.Parameter) and not tensor.is_leaf):
        raise RuntimeError(
            "the script sets the grad of a sharded weight that a forward pass has gathered, so it "
            "would reach only that copy. Return the gradient from the autograd function, or set "
            "the grad of what model.parameters() gives"
        )
    _stock_grad.__set__(tensor, gradient)


compat.never_compile_alone(_set_gradient)


class _Gathered(Tensor):
    """A whole weight, whose `grad` cannot be set."""

    __slots__ = ()
    __torch_function__ = nn.Parameter.__torch_function__  # Results are plain tensors.
    grad = property(_stock_grad.__get__, _set_gradient, _stock_grad.__delete__)


def install() -> None:
    """Protects `DTensor.grad` too: under tensor parallelism, a gathered weight is a DTensor."""
    DTensor.grad = _Gathered.grad  # type: ignore[assignment]


def _require_fresh(parameter: Tensor, weight: Weight, writes: int, gradient: object = None) -> None:
    if compat.writes_to(parameter) != writes:
        raise RuntimeError(
            f"{weight.name} has been modified by an inplace operation since the forward pass "
            "gathered it. Change a sharded weight only after the backward pass. A module must read "
            "its weights in each step, and cannot keep one from an earlier step"
        )
