"""The modules of a sharded model. Each gets a subclass whose parameters are gathered when read."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor, Replicate

from comms import compat
from comms.training.buffers import Buffers
from comms.training.shards import kept
from comms.training.shards.ops import GATHER, KEPT
from disthooks.compat import dtensors, tracing
from disthooks.compat.hooks import Traced
from disthooks.parallel import forward
from disthooks.parallel.sharded import eager, traced
from disthooks.parallel.sharded.directory import members, sharded_in
from disthooks.parallel.sharded.weight import Weight


class _FsdpMark:
    """The attribute on which Hugging Face's `generate` keeps a finished rank stepping.

    Dynamo must find it false, or it would take the module for FSDP's. Some versions get the
    attribute, and others this object.
    """

    def __get__(self, module: object, kind: object = None) -> bool:
        return tracing.compilation() is None

    def __bool__(self) -> bool:
        return False


class Sharded:
    """The first base class of a sharded module, ahead of the module's own class."""

    _parameters: dict[str, Any]
    _sharded: Mapping[str, Weight] = {}  # by the parameter's name in this module
    _shared_buffers: Buffers | None = None  # only on the model that data_parallel was given
    _keeps_weights = False  # whether any of its own or its children's are kept whole
    _is_fsdp_managed_module = _FsdpMark()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._shared_buffers is not None and forward.replica_of(self) is None:
            forward.on_call(self, args)
        if is_dynamo_compiling():
            if self._keeps_weights:
                _on_traced_call(self)
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        if self._keeps_weights:
            eager.refresh_if_outermost(self)
        eager.enter()
        returned = False
        try:
            result = super().__call__(*args, **kwargs)  # type: ignore[misc]
            returned = True
        finally:
            eager.leave(self, returned)
        return result

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        members.add(self)
        _count_writes(self)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._apply(*args, **kwargs)  # type: ignore[misc]
        _count_writes(self)
        return result

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)  # type: ignore[misc]
        _count_writes(self)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes whole tensors too, as the plain model saves them. `state` is PyTorch's copy."""
        for name, weight in self._sharded.items():
            whole: Any = state.get(prefix + name)
            if type(whole) in (Tensor, nn.Parameter) and whole.shape == weight.shape:
                state[prefix + name] = weight.shard_of(_inner_part(whole, weight))
        super()._load_from_state_dict(state, prefix, *rest)  # type: ignore[misc]
        _count_writes(self)
        for parameter, _ in sharded_in(self):
            kept.distrust(compat.local_part(parameter))


compat.never_compile_alone(Sharded.__call__)


def _on_traced_call(module: Any) -> None:
    _refresh_ahead_of_graph()


@torch.compiler.assume_constant_result
def _refresh_ahead_of_graph() -> None:
    """Has the graph's caller refresh the module's weights. Dynamo runs this as it traces."""
    is_outermost = [*tracing.traced_calls()].count(Sharded.__call__.__code__) == 1
    if is_outermost and (module := Traced("module")).can_call_ahead():
        module.call_ahead(eager.refresh_if_outermost)


def _count_writes(module: Any) -> None:
    """Has autograd notice writes to the local shards, from which a backward graph gathers again.

    This is needed again whenever the module's parameters get new memory.
    """
    for parameter, _ in sharded_in(module):
        dtensors.count_writes_in_shard(parameter)


def _inner_part(whole: Tensor, weight: Weight) -> Tensor:
    if (mesh := weight.inner_mesh) is None:
        return whole
    everywhere = DTensor.from_local(whole.detach(), mesh, [Replicate()] * mesh.ndim)
    return everywhere.redistribute(placements=weight.inner_placements).to_local()


class _ShardedList(Sharded):
    def __getitem__(self, index: Any) -> Any:
        """A slice gives a plain list, since a ParameterList would make new parameters."""
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]  # type: ignore[arg-type]
        return super().__getitem__(index)  # type: ignore[misc]


@torch.compiler.assume_constant_result
def _traces_forward() -> bool:
    """Whether Dynamo, which runs this, is tracing the model and not other code of the step."""
    inside = eager.is_in_forward() or Sharded.__call__.__code__ in tracing.traced_calls()
    if inside:
        tracing.at_end_of_trace(traced.finalize)
    return inside


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """In code that it traces, Dynamo 2.11 would always answer yes."""
    return torch.compiler.is_exporting()


def _gathering_property(name: str) -> property:
    def read(self: Any) -> Any:
        parameter = self._parameters.get(name)
        if parameter is None:  # It has been deleted, or set to None.
            return self.__getattr__(name)
        if not isinstance(parameter, DTensor):  # as under `torch.func.functional_call`
            return parameter
        weight = self._sharded[name]
        if not is_dynamo_compiling():
            return eager.read(parameter, weight)
        if not _traces_forward():
            return parameter
        with torch.enable_grad():
            if weight.is_kept and not _is_exporting():
                whole = weight.as_read(KEPT(parameter.to_local(), weight.layout, "", "", False))
            else:
                whole = weight.as_read(GATHER(parameter.to_local(), weight.layout))
        return tracing.as_parameter(whole, parameter)

    compat.never_compile_alone(read)
    return property(read)


@functools.cache
def _subclass(own: type, names: tuple[str, ...]) -> type:
    """The sharded subclass of a module class. It keeps the name, which libraries look up."""
    ours = _ShardedList if issubclass(own, nn.ParameterList) else Sharded
    bases = (own,) if issubclass(own, Sharded) else (ours, own)
    spelling = {"__module__": own.__module__, "__qualname__": own.__qualname__}
    properties = {name: _gathering_property(name) for name in names}
    return type(own)(own.__name__, bases, spelling | properties)


def convert(module: Any, weights: dict[str, Weight], keeps_weights: bool) -> None:
    """Gives a module its sharded class. Even one without `weights` may read its children's."""
    never_runs = type(module) in (nn.ModuleList, nn.ModuleDict) or tracing.is_compiled(module)
    if never_runs and not weights:
        return
    if not isinstance(module, Sharded) or weights.keys() - module._sharded.keys():
        own: type = type(module)
        module.__class__ = _subclass(own, tuple(weights))
    vars(module).update(_sharded=weights, _keeps_weights=keeps_weights)
    members.add(module)
    _count_writes(module)
