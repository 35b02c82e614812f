"""Honours the writes that DTensor silently drops, on the meshes of sharded models.

Hand-written updates assign to `.data`. Initializers write to some rows, as in `weight[0].zero_()`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from comms import compat
from disthooks.compat import dtensors, tracing
from disthooks.parallel.sharded import mixing
from disthooks.parallel.sharded.directory import is_on_our_mesh

_stock_data: Any = Tensor.data
# The ops that take a view of some rows, for which DTensor gathers a copy.
_VIEWS = ("slice", "select", "split", "split_with_sizes", "unbind", "diagonal", "unfold")


def install() -> None:
    for name, ours in (
        ("data", property(_get_data, _set_data)),
        ("__getitem__", _get_item),
        ("__setitem__", _set_item),
    ):
        setattr(DTensor, name, ours)
    dtensors.override(_VIEWS, _take_view)


def _get_data(tensor: DTensor) -> Any:
    """`.data` with the tensor's version counter, so that autograd notices writes to it."""
    if not is_on_our_mesh(tensor):
        return _stock_data.__get__(tensor)
    with torch.inference_mode(False):  # There, a DTensor cannot be detached.
        return tensor.detach()


def _set_data(tensor: DTensor, new: Tensor) -> None:
    if not is_on_our_mesh(tensor):
        return _stock_data.__set__(tensor, new)
    if not isinstance(new, DTensor) or dtensors.cut_of(new) != dtensors.cut_of(tensor):
        raise TypeError(
            "`.data` of a sharded tensor takes only a DTensor that is sharded alike. To set "
            "parameters from whole tensors, use the model's load_state_dict"
        )
    _stock_data.__set__(tensor, new)
    dtensors.set_values(tensor, new)
    torch.autograd.graph.increment_version(tensor)


def _is_ours(tensor: DTensor) -> bool:
    sharded = not all(each.is_replicate() or each.is_partial() for each in tensor.placements)
    return sharded and is_on_our_mesh(tensor) and not torch.compiler.is_compiling()


def _set_item(tensor: DTensor, index: Any, new: Any) -> None:
    if not _is_ours(tensor) or (tensor.requires_grad and torch.is_grad_enabled()):
        return Tensor.__setitem__(tensor, index, new)
    whole = _whole(tensor.detach())
    whole[tracing.map_leaves(_whole, index)] = _whole(new)
    _copy_from_whole(tensor, whole)


def _copy_from_whole(tensor: DTensor, whole: Tensor) -> None:
    mesh = tensor.device_mesh
    tensor.copy_(DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim))


def _whole(item: Any) -> Any:
    return item.full_tensor() if isinstance(item, DTensor) else item


def _get_item(tensor: DTensor, index: Any) -> Any:
    picked: Any = Tensor.__getitem__(tensor, index)
    is_view = isinstance(picked, DTensor) and dtensors.is_view(picked)
    if _is_ours(tensor) and is_view and _is_copy(picked, tensor):
        source: Any = tensor.detach()
        _storing(picked, functools.partial(_set_item, source, index, picked.detach()))
    return picked


def _take_view(stock: Callable[[], Any], op: Any, args: Any, kwargs: Any) -> Any:
    """Runs a view op such as `chunk`, and has writes to its results reach the shards."""
    result, (tensor, *rest) = stock(), args
    if not _is_ours(tensor) or dtensors.is_traced(tensor):
        return result

    def store(place: int, source: DTensor, rows: DTensor) -> None:
        whole = _whole(source)
        tracing.leaves(op(whole, *rest, **kwargs))[place].copy_(_whole(rows))
        _copy_from_whole(source, whole)

    for place, view in enumerate(tracing.leaves(result)):
        if _is_copy(view, tensor):
            _storing(view, functools.partial(store, place, tensor.detach(), view.detach()))
    return result


def _is_copy(view: DTensor, source: DTensor) -> bool:
    mine, theirs = (compat.local_part(each).untyped_storage() for each in (view, source))
    return mine is not theirs


def _storing(tensor: DTensor, store: Callable[[], None]) -> None:
    tensor.__class__, vars(tensor)["_store"] = _Rows, store


class _Rows(DTensor):
    """A gathered copy of some rows, or a view of one. What is written to it goes to the shards."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        rows = [each for each in tracing.leaves((args, kwargs)) if isinstance(each, cls)]
        with dtensors.without_overrides():
            before = list(map(compat.writes_to, rows))
            result = mixing.call(function, args, kwargs or {})
            for each, writes in zip(rows, before, strict=True):
                store, memory = vars(each)["_store"], compat.local_part(each).untyped_storage()
                if compat.writes_to(each) != writes:
                    store()
                for view in (leaf for leaf in tracing.leaves(result) if type(leaf) is DTensor):
                    if compat.local_part(view).untyped_storage() is memory:
                        _storing(view, store)
        return result


for _function in (_get_data, _set_data, _get_item, _set_item):
    compat.never_compile_alone(_function, nor_callees=True)
