"""The insides of DTensor: meshes and placements as FSDP2 makes them, and its storage."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from types import MethodWrapperType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from comms import compat
from disthooks.compat import private

Handler = Callable[[Callable[[], Any], Any, Any, Any], Any]
LIST_UPDATES = private.LIST_UPDATES
_table_lock = threading.RLock()


def joined(group: dist.ProcessGroup, inner: DeviceMesh) -> DeviceMesh | None:
    """A mesh of `group` and then `inner`. None unless both are dimensions of one named mesh."""
    root: Any = inner._get_root_mesh()
    for name in root.mesh_dim_names or ():
        if name not in (inner.mesh_dim_names or ()) and root.get_group(name) is group:
            return DeviceMesh._concatenate([root[name], inner])
    return None


def rows_within(pieces: int) -> Placement:
    """Shards the rows that are left to a rank once later dimensions have made `pieces` of them."""
    return private.StridedShard(0, split_factor=pieces) if pieces > 1 else Shard(0)


def set_values(tensor: DTensor, new: DTensor) -> None:
    """Gives `tensor` the shard and the spec of `new`, which `tensor.data = new` does not."""
    tensor._local_tensor, tensor._spec = new._local_tensor, new._spec
    count_writes_in_shard(tensor)


def count_writes_in_shard(tensor: DTensor) -> None:
    """Gives the local tensor, which a compiled graph saves, the DTensor's version counter."""
    tensor._local_tensor = with_counter_of(tensor, tensor._local_tensor)


def with_counter_of(tensor: DTensor, values: Tensor) -> Tensor:
    """An alias of `values`. Autograd takes a write to `tensor` for a write to that alias."""
    if tensor.is_inference() or values.is_inference():
        return values
    with private.without_subclasses():
        alias = Tensor.detach(tensor)  # a plain tensor with the counter, and no memory
    alias.data = values
    return alias


def is_view(tensor: DTensor) -> bool:
    return tensor._is_view()


def cut_of(tensor: object) -> Any:
    """The mesh, the placements and the whole shape of a DTensor. None for anything else."""
    spec = tensor._spec if isinstance(tensor, DTensor) else None
    return None if spec is None else (spec.mesh, spec.placements, spec.shape)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def leaves_behind(tensor: Tensor) -> Iterator[Tensor]:
    """The DTensors that autograd knows this one to come from, with no plain tensor on the way."""
    if tensor.grad_fn is None:
        yield tensor
    pending: list[Any] = [tensor.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen and "TorchTensor" not in node.name():
            seen.add(node)
            pending += (edge for edge, _ in node.next_functions)
            yield from [node.variable] if hasattr(node, "variable") else []


def same_view_of(base: Tensor, view: Any) -> Any:
    """Applies to `base` the ops that made `view`."""
    return view._view_func_unsafe(base)


def intercept_functions(call: Callable[[Any, Any, Any], Any]) -> None:
    """Has `call(function, args, kwargs)` run PyTorch's functions on DTensors, above autograd."""

    def torch_function(
        cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if len(types) > 1 and not all(
            issubclass(each, DTensor) or each is Tensor for each in types
        ):
            return NotImplemented  # The other subclass decides.
        with without_overrides():
            if type(function) is MethodWrapperType:  # It gets or sets an attribute.
                return function(*args)
            return call(function, args, kwargs or {})

    compat.never_compile_alone(torch_function, nor_callees=True)
    DTensor.__torch_function__ = classmethod(torch_function)  # type: ignore[assignment]


def intercept_autograd_functions(call: Callable[[type, Callable[..., Any], Any, Any], Any]) -> None:
    """Has `call(cls, apply, args, kwargs)` run each `Function.apply` that has a DTensor.

    Libraries bind `apply` when they are imported, so it patches the method that this one calls. In
    torch 2.16 there is none, as `apply` is written in C++.
    """
    is_python = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
    base: Any = private.SingleLevelFunction if is_python else torch.autograd.Function

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        stock = super(base, cls).apply
        for each in (*args, *kwargs.values()):
            if isinstance(each, DTensor):
                return call(cls, stock, args, kwargs)
        return stock(*args, **kwargs)

    compat.never_compile_alone(apply)
    base.apply = classmethod(apply)


def is_traced(tensor: Any) -> bool:
    return type(tensor._local_tensor) is not Tensor


def override(names: Iterable[str], handler: Handler) -> None:
    """Has `handler(stock, op, args, kwargs)` run these ATen ops on DTensors, in all overloads.

    `stock()` gives DTensor's own result.
    """
    for packet in (getattr(torch.ops.aten, name) for name in names):
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            _handlers()[op] = functools.partial(_handle, handler)


def _handlers() -> dict[Any, Any]:
    return DTensor._op_dispatcher._custom_op_handlers


def _handle(handler: Handler, op: Any, args: Any, kwargs: Any) -> Any:
    def stock() -> Any:
        """DTensor has no entry that passes over its table of handlers."""
        with _table_lock:
            ours = _handlers().pop(op)
            try:
                return op(*args, **kwargs)
            finally:
                _handlers()[op] = ours

    return handler(stock, op, args, kwargs)


without_overrides = private.without_overrides
