"""Gives a random op or `eye` on a sharded tensor the values that it gives the whole tensor.

DTensor would have each rank fill its shard alone, so on CPUs equal seeds would give equal shards.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from comms import compat
from disthooks.compat import dtensors, tracing
from disthooks.parallel.sharded.directory import is_on_our_mesh

# These read only the shape of their first argument, so it need not be gathered.
_FILLS = (
    *("uniform_", "normal_", "bernoulli_", "random_", "exponential_", "cauchy_", "log_normal_"),
    *("geometric_", "uniform", "normal_functional", "rand_like", "randn_like", "randint_like"),
)
_OTHERS = ("bernoulli", "normal", "poisson", "native_dropout", "rand", "randn", "randint", "eye")


def install() -> None:
    dtensors.override((*_FILLS, *_OTHERS), _draw)


def _draw(stock: Callable[[], Any], op: Any, args: Any, kwargs: Any) -> Any:
    """Every rank draws the whole tensor and keeps its shard, so the generators stay in step."""
    operands = [each for each in tracing.leaves((args, kwargs)) if isinstance(each, DTensor)]
    target = kwargs.get("out", operands[0])
    if not is_on_our_mesh(target) or any(each.is_partial() for each in target.placements):
        return stock()
    unread = "out" in kwargs or op.overloadpacket.__name__ in _FILLS

    def whole(item: Any) -> Any:
        if item is target and unread and sum(each is target for each in operands) == 1:
            return compat.local_part(item).new_empty_strided(item.shape, item.stride())
        detached: Any = item.detach() if isinstance(item, DTensor) else item
        return detached.full_tensor() if isinstance(detached, DTensor) else item

    args, kwargs = tracing.map_leaves(whole, (args, kwargs))
    drawn = tracing.map_leaves(lambda each: _sharded_like(target, each), op(*args, **kwargs))
    if not tracing.mutates(op):
        return drawn
    compat.local_part(target).copy_(compat.local_part(drawn))
    return target


def _sharded_like(target: DTensor, whole: Tensor) -> DTensor:
    """Shards `whole`. Replicas of a shard take the first one's values, as seeds may differ."""
    mesh, placements = target.device_mesh, target.placements
    everywhere = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim)
    local, ops = everywhere.redistribute(mesh, placements).to_local(), tracing.functional_ops
    for dim, placement in enumerate(placements):
        if placement.is_replicate() and not local.is_meta:
            group = mesh.get_group(dim).group_name
            local = ops.wait_tensor(ops.broadcast(local.contiguous(), 0, group))
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
