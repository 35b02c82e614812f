"""Checks at run time that tensors are equal on all ranks, which a graph does not say."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from disthooks.context import PassContext
from disthooks.graph.collectives import Collective
from disthooks.passes.rows import Recipe

aten = torch.ops.aten
_LEAST_TOLERANCE = 1e-4  # Replicas may differ by rounding, since some kernels add in any order.
_EXACT = 2**24  # A float32 holds every whole number below this.
_MESSAGE = (
    "sequence_parallel cannot be used here. The work behind the all-reduce at {source} must be the "
    "same on all ranks of group {group}, but a residual, a weight, an op or a number in it differs"
)


def require_equal(
    graph: Graph,
    ctx: PassContext,
    like: Collective,
    tensors: dict[Node, bool],
    recipes: Sequence[Recipe],
) -> None:
    """Adds one small all-reduce for each phase. `tensors` says of each whether it is large.

    The ops of the `recipes` are compared too, with the numbers that are written into them.
    """
    work = [each for each in recipes if not getattr(each.target, "is_view", False)]
    code = zlib.crc32(repr([each.describe() for each in work]).encode())
    symbolic: dict[str, Any] = {
        str(number): number for each in work for number in each.symbolic_numbers
    }
    in_backward = behind_tangents(graph)
    for is_backward in (False, True):
        prints, small = [], defaultdict(list)
        for node in (node for node in tensors if (node in in_backward) == is_backward):
            if not isinstance(fake := node.meta["val"], Tensor):
                prints.append(ctx.call(_number_fingerprint, node, like.device))
            elif tensors[node]:
                prints.append(ctx.call(_fingerprint, node))
            else:
                small[fake.dtype, fake.device].append(node)
        prints += [ctx.call(_joint_fingerprint, *nodes) for nodes in small.values()]
        for number in () if is_backward else (code, *symbolic.values()):
            prints.append(ctx.call(_number_fingerprint, number % _EXACT, like.device))
        if prints:
            mine = ctx.call(lambda *each: torch.cat([x.to(like.device) for x in each]), *prints)
            largest = ctx.emit("all_reduce", mine, like=like.group, op="max")
            message = _MESSAGE.format(
                source=like.source or "an unknown line", group=like.group_name
            )
            ctx.call(aten._assert_async.msg, ctx.call(_agree, largest), message)


def behind_tangents(graph: Graph) -> set[Node]:
    """In a joint graph, the nodes that need the gradients of its results."""
    found: set[Node] = set()
    for node in graph.nodes:
        is_tangent = node.op == "placeholder" and "tangents" in str(node.target)
        if is_tangent or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _fingerprint(tensor: Tensor) -> Tensor:
    """A weighted sum, its negative, and how far the ranks' sums may lie apart."""
    rounding = 2 * torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
    rows = tensor.float().reshape(-1, tensor.shape[-1])
    down, across = (torch.arange(n, device=tensor.device).mul(1.7).cos() for n in rows.shape)
    total = ((rows * across).sum(1) * down).sum()
    tolerance = rows.square().sum(1).sum().sqrt() * max(rounding, _LEAST_TOLERANCE)
    return torch.stack([total, -total, tolerance])


def _joint_fingerprint(*tensors: Tensor) -> Tensor:
    return _fingerprint(torch.cat([each.reshape(-1) for each in tensors]))


def _number_fingerprint(number: float, device: torch.device) -> Tensor:
    own = torch.full((), number, dtype=torch.float32, device=device)
    return torch.stack([own, -own, torch.zeros_like(own)])


def _agree(largest: Tensor) -> Tensor:
    """A NaN passes, so that a step with an overflow can be skipped as usual."""
    highest, negated_lowest, tolerance = largest.view(-1, 3).unbind(1)
    return (highest + negated_lowest > tolerance).any().logical_not()
