"""`data_parallel`: puts a model's gradient all-reduces into its compiled backward graph."""

import contextlib
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from comms import RankMismatchError, compat
from comms.eager import member_group
from comms.gradients import Replica, watch_all
from comms.text import by_rank
from comms.transport.backend import objects_from_all
from disthooks.compat import tracing

M = TypeVar("M", bound=nn.Module)
_STATE = "_disthooks"  # None in a module that only got its class from one of ours, as a slice does
_ORIGINAL = "_disthooks_original"


def data_parallel(model: M, group: dist.ProcessGroup | None = None) -> M:
    """Average the model's gradients over `group`, and return the same model.

    The group's first rank gives all others its weights and buffers. The model gains `no_sync()`,
    which works like DDP's. Call this once the model is on its device, and before compiling it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"data_parallel takes an nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError("data_parallel takes the place of DDP: pass the model itself")
    if tracing.is_compiled(model):
        raise ValueError("the model is already compiled: use hooks.compile(data_parallel(model))")
    if any(vars(module).get(_STATE) for module in model.modules()):
        raise ValueError("data_parallel was already applied to this model, or to a part of it")
    group = member_group(group)
    _broadcast(model, group)
    shared = _Shared(Replica(model, group))
    names = {id(parameter): name for name, parameter in shared.replica.parameters.items()}
    owners = [(module, _own_names(module, names)) for module in model.modules()]
    uses = Counter(name for _, own in owners for name in own.values())
    shared.tied = {
        name: (module, attr)
        for module, own in owners
        for attr, name in own.items()
        if uses[name] > 1
    }
    for module, own in owners:
        if own or module is model:
            vars(module)[_STATE] = _Part(shared, own)
            module.__class__ = _class_for(module, tuple(own), module is model)
    return model


def _own_names(module: nn.Module, names: dict[int, str]) -> dict[str, str]:
    """By attribute, the model's name for each parameter that `module` holds itself."""
    parameters, _ = compat.tables_of(module)
    return {attr: names[id(p)] for attr, p in parameters.items() if id(p) in names}


class _Shared:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.tied: dict[str, tuple[nn.Module, str]] = {}
        self.labelled: dict[str, Tensor] = {}  # the tied parameters, during a compiled forward


class _Part:
    def __init__(self, shared: _Shared, names: dict[str, str]) -> None:
        self.shared, self.names = shared, names

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """For a module that copies its own `__dict__`, as a parametrized one does."""


def _label(parameter: Any, name: str, replica: Replica) -> Any:
    if not (replica.syncing and torch.is_grad_enabled() and parameter.requires_grad):
        return parameter
    label = torch.ops.comms.parameter.default
    if not isinstance(parameter, DTensor):
        return label(parameter, name, replica.group_name, replica.accumulates)
    local = label(parameter.to_local(), name, replica.group_name, replica.accumulates)
    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(
        local, mesh, placements, shape=parameter.shape, stride=parameter.stride()
    )


@torch.compiler.assume_constant_result
def _watch_while_tracing() -> None:
    watch_all()


def _root_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    """Looks out for new parameters, and labels tied ones once for all their uses."""

    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        if model._disthooks is None:
            return original(model, *args, **kwargs)
        shared = model._disthooks.shared
        if not torch.compiler.is_dynamo_compiling():
            shared.labelled = {}
            shared.replica.roster.refresh()
            return original(model, *args, **kwargs)
        _watch_while_tracing()
        if not shared.tied:  # Dynamo cannot checkpoint a function that has side effects.
            return original(model, *args, **kwargs)
        shared.labelled = {  # They are then averaged once, even across graph breaks.
            name: _label(module._parameters[attr], name, shared.replica)
            for name, (module, attr) in shared.tied.items()
        }
        output = original(model, *args, **kwargs)
        shared.labelled = {}
        return output

    forward.__code__ = forward.__code__.replace()  # Dynamo's recompile limit is per code object.
    return functools.wraps(original)(forward)


def _reader(attr: str) -> property:
    def read(module: Any) -> Any:
        if attr not in module._parameters:  # It was deleted, as weight_norm and pruning do.
            return vars(module)[attr] if attr in vars(module) else module.__getattr__(attr)
        parameter, part = module._parameters[attr], module._disthooks
        if parameter is None or part is None:
            return parameter
        if not torch.compiler.is_dynamo_compiling():
            part.shared.replica.roster.notice(parameter)
            return parameter
        name = part.names[attr]
        if name in part.shared.labelled:
            return part.shared.labelled[name]
        return _label(parameter, name, part.shared.replica)

    return property(read, lambda module, value: vars(module).update({attr: value}))


@contextlib.contextmanager
def _no_sync(model: Any) -> Iterator[None]:
    """Keep gradients local. The next backward outside this block averages them all."""
    if model._disthooks is None:
        raise RuntimeError("this is a slice or a copy: call no_sync on what data_parallel returned")
    replica = model._disthooks.shared.replica
    replica.roster.refresh()
    syncing, replica.syncing, replica.accumulates = replica.syncing, False, True
    try:
        yield
    finally:
        replica.syncing = syncing


def _class_for(module: nn.Module, attrs: tuple[str, ...], is_root: bool) -> type:
    plain = parametrize.type_before_parametrizations(module)
    ours = _labelling(vars(plain).get(_ORIGINAL, plain), attrs, is_root)
    if not parametrize.is_parametrized(module):
        return ours
    # `remove_parametrizations` edits the topmost class and then drops it, so ours goes beneath.
    return type(type(module).__name__, (ours,), dict(vars(type(module))))


@functools.cache
def _labelling(original: Any, attrs: tuple[str, ...], is_root: bool) -> type:
    """A subclass that passes for `original`, and labels parameters that compiled code reads."""

    def reduce(module: Any, protocol: int) -> Any:
        """Copies and pickles are of the plain model."""
        state = dict(module.__getstate__())
        state.pop(_STATE, None)
        return object.__new__, (original,), state

    members: dict[str, Any] = {attr: _reader(attr) for attr in attrs}
    members |= {"__module__": original.__module__, "__qualname__": original.__qualname__}
    members |= {"__reduce_ex__": reduce, _STATE: None, _ORIGINAL: original}
    if is_root:
        members["no_sync"] = _no_sync
        if not issubclass(original, torch.jit.ScriptModule):  # whose class has no `forward`
            members["forward"] = _root_forward(original.forward)
    return type(original)(original.__name__, (original,), members)


@torch.no_grad()
def _broadcast(model: nn.Module, group: dist.ProcessGroup) -> None:
    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    if unready := [name for name, t in tensors.items() if nn.parameter.is_lazy(t) or t.is_meta]:
        raise ValueError(
            f"{unready[0]} has no values yet; initialize the model before data_parallel"
        )
    if group.size() == 1 or dist.get_backend(group) == "fake":
        return
    local = {name: compat.local_part(tensor) for name, tensor in tensors.items()}
    _require_alike([f"{name} {t.dtype} {list(t.shape)}" for name, t in local.items()], group)
    for tensor in local.values():
        dense = tensor.contiguous()
        dist.broadcast(dense.view(-1).view(torch.uint8), group=group, group_src=0)
        tensor.copy_(dense)


def _require_alike(lines: list[str], group: dist.ProcessGroup) -> None:
    """A broadcast between tensors of different sizes would abort the process."""
    from_all = functools.partial(objects_from_all, group=group)
    if len(set(from_all(hashlib.sha256(repr(lines).encode()).digest()))) > 1:
        models = [[*model, "nothing more"] for model in from_all(lines)]
        first = next(row for row in zip(*models, strict=False) if len(set(row)) > 1)
        table = by_rank(dict(zip(dist.get_process_group_ranks(group), first, strict=True)))
        raise RankMismatchError(f"ranks gave data_parallel different models\n{table}")
