"""Tells a graph's reads of kept weights how those travel, and whether each needs a copy."""

import functools
import math
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from comms import codec_dtypes, compat
from comms.dispatch.named import Routing
from comms.training.shards.layout import Layout, parse_layout
from comms.training.shards.ops import KEPT
from disthooks.compat import tracing
from disthooks.driver.routing import routing_for
from disthooks.graph.values import value
from disthooks.pipeline import Step

aten = torch.ops.aten
# Besides pointwise ops: those that Inductor never turns into a write to their input.
_READERS = {
    *(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward),
    *(aten.embedding, aten.index, aten.cat, aten.constant_pad_nd, aten.sum, aten.mean),
    torch.ops.prims.convert_element_type,
}


def settle(graph: Graph, steps: Sequence[Step]) -> None:
    routing_on = functools.cache(lambda group: routing_for(steps, True, compat.group_named(group)))
    for read in graph.find_nodes(op="call_function", target=KEPT):
        shard, text, *_ = read.args
        routing = routing_on((layout := parse_layout(text)).group)
        route = "same_host" if routing.same_host else "backend"
        codec = _codec(routing, layout, value(read).dtype)
        read.args = (shard, text, route, codec, _is_only_read(read))


def _codec(routing: Routing, layout: Layout, dtype: torch.dtype) -> str:
    weight = [((layout.name, *layout.aliases), math.prod(layout.shape) * dtype.itemsize)]
    for codec, choose, _ in routing.weights if layout.size > 1 else ():
        if dtype in codec_dtypes(codec) and (choose is None or choose(weight)):
            return codec
    return ""


def _is_only_read(node: Node) -> bool:
    """Whether the node's memory stays in the graph, and nothing may be written over it there."""
    for user in node.users:
        if not tracing.is_op(op := user.target):
            return False
        if getattr(op, "is_view", False) or op is aten.reshape.default:
            if not _is_only_read(user):
                return False
        elif getattr(op, "overloadpacket", None) not in _READERS and not _is_pointwise(op):
            return False
    return True


def _is_pointwise(op: object) -> bool:
    return torch.Tag.pointwise in getattr(op, "tags", ()) and not tracing.mutates(op)
