"""Makes a sharded tensor whole in any call that also has a plain tensor.

That is how a loss can read the head's weight, and how a method other than `forward` can run.
DTensor refuses most such calls, or takes a plain loss for one that all ranks share.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from comms import compat
from disthooks.compat import dtensors, tracing
from disthooks.parallel.sharded import eager, reads, updates
from disthooks.parallel.sharded.directory import is_on_our_mesh, is_sharded, weight_of

# These take the tensor itself, and not its values.
_BY_IDENTITY = ("grad", "backward", "_has_compatible_shallow_copy_type", "is_set_to")


def install() -> None:
    dtensors.intercept_functions(call)
    dtensors.intercept_autograd_functions(_apply)


def call(function: Any, args: Any, kwargs: Any) -> Any:
    """Runs a PyTorch function that has a DTensor among its arguments."""
    if updates.is_local(function, args, kwargs):
        return updates.run(function, args, kwargs)
    plain, ours = _operands(args, kwargs)
    if not ours or _must_stay_sharded(function, args, kwargs):
        return function(*args, **kwargs)
    if not (plain and _needs_whole(plain, ours)):
        try:  # With plain scalars, as in an optimizer, the result stays sharded.
            return _on_shards(function, args, kwargs, ours)
        except (RuntimeError, AssertionError):  # DTensor cannot flatten uneven shards, say.
            # Between forward passes, nothing would notice a write to such a view of a copy.
            in_model = eager.is_in_forward() or dtensors.is_traced(ours[0])
            if not (plain or (in_model and any(map(_is_from_weights, ours)))):
                raise
    return _on_whole(function, args, kwargs, ours)


def _on_shards(function: Any, args: Any, kwargs: Any, ours: list[DTensor]) -> Any:
    """DTensor's gradient of a maximum over the shards can be NaN, so it takes that of replicas."""
    result = function(*args, **kwargs)
    is_trained = isinstance(result, DTensor) and result.requires_grad
    ops = {getattr(each, "reduce_op", "") for each in result.placements} if is_trained else set()
    if ops.isdisjoint(("max", "min")) or not any(map(_is_from_weights, ours)):
        return result
    replicas = {
        id(each): each.redistribute(placements=[Replicate()] * each.device_mesh.ndim)
        for each in ours
    }
    return _with(replicas, function, args, kwargs)


def _needs_whole(plain: list[Tensor], ours: list[DTensor]) -> bool:
    """Whether DTensor would take one rank's own scalar, such as its loss, for a shared one."""
    if any(placement.is_partial() for each in ours for placement in each.placements):
        return True
    is_model = torch.is_grad_enabled() or any(each.dim() for each in plain)
    return is_model and any(map(_is_from_weights, ours))


def _is_from_weights(tensor: DTensor) -> bool:
    """Whether it comes from sharded parameters, and not from other code on an equal mesh."""
    if dtensors.is_traced(tensor):
        return tensor.requires_grad
    leaves = dtensors.leaves_behind(dtensors.base_of(tensor))
    return any(isinstance(each, nn.Parameter) and is_sharded(each) for each in leaves)


def _apply(kind: type, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs an autograd function, whose kernels may not know DTensor. PyTorch's own ones do."""
    if not kind.__module__.startswith("torch."):
        plain, ours = _operands(args, kwargs)
        if plain and (weights := list(filter(_is_from_weights, ours))):
            return _on_whole(apply, args, kwargs, weights)
    return apply(*args, **kwargs)


def _operands(args: Any, kwargs: Any) -> tuple[list[Tensor], list[DTensor]]:
    """The plain tensors, and those on the mesh of a sharded model."""
    items = list(_flat((*args, *kwargs.values())))
    plain = [each for each in items if isinstance(each, Tensor) and not isinstance(each, DTensor)]
    return plain, list(filter(is_on_our_mesh, items))


def _flat(items: Any) -> Iterator[Any]:
    for item in items:
        yield from item if isinstance(item, list | tuple) else (item,)


def _must_stay_sharded(function: Any, args: Any, kwargs: Any) -> bool:
    name = getattr(function, "__name__", "").partition(".")[0]
    in_place = name.startswith(("__i", "__setitem")) if name.endswith("__") else name.endswith("_")
    targets = _flat((*(args or [*kwargs.values()])[:in_place], kwargs.get("out")))
    return name in _BY_IDENTITY or any(isinstance(each, DTensor) for each in targets)


def _on_whole(function: Any, args: Any, kwargs: Any, ours: list[DTensor]) -> Any:
    wholes = {key: _whole(each) for key, each in {id(each): each for each in ours}.items()}
    before = [compat.writes_to(each) for each in wholes.values()]
    result = _with(wholes, function, args, kwargs)
    if [compat.writes_to(each) for each in wholes.values()] != before:
        eager.forget_reads(ours)
        raise RuntimeError(
            f"{getattr(function, '__name__', 'a call')} writes to a sharded tensor, but needs it "
            "whole, so the write would reach only a gathered copy"
        )
    return result


def _with(replacements: Mapping[int, Tensor], function: Any, args: Any, kwargs: Any) -> Any:
    """Calls the function with some arguments replaced. They are known by their ids."""
    args, kwargs = tracing.map_leaves(lambda each: replacements.get(id(each), each), (args, kwargs))
    return function(*args, **kwargs)


def _whole(tensor: DTensor) -> Tensor:
    """A parameter and its views share one gather, however often a chunked loss uses them."""
    base = dtensors.base_of(tensor)
    if base is not tensor and isinstance(base, DTensor) and _is_from_weights(base):
        whole: Tensor = dtensors.same_view_of(_whole(base), tensor)
        return whole if tensor.requires_grad else whole.detach()
    is_parameter = isinstance(tensor, nn.Parameter) and tensor.is_leaf
    if is_parameter and not dtensors.is_traced(tensor) and tracing.compilation() is None:
        weight = weight_of(tensor)
        if weight and weight.inner_mesh is None:
            return eager.read_whole(tensor, weight)
    reads.require_all_ranks(tensor)
    return tensor.full_tensor()
