"""Prepares a sharded model's joint graph, before PyTorch splits it into forward and backward."""

import operator

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from comms.training.shards.ops import GATHER, READS, SCATTER
from disthooks.graph import order
from disthooks.graph.values import call, value

aten = torch.ops.aten
_CASTS = (torch.ops.prims.convert_element_type.default,)
_COPIES = (*_CASTS, aten.clone.default, aten.constant_pad_nd.default, aten.cat.default)
_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_LAST_REGION = 1 << 30  # What feeds a later checkpointed region is saved after all.


def prepare(graph: Graph) -> None:
    if any(graph.find_nodes(op="call_function", target=op) for op in READS):
        _cast_before_gathering(graph)
        _sum_before_scattering(graph)
        _gather_again_in_backward(graph)


def _cast_before_gathering(graph: Graph) -> None:
    """Moves autocast's casts ahead of the gathers. A weight used in two dtypes is sent in both."""
    for gather in graph.find_nodes(op="call_function", target=GATHER):
        shard, layout = gather.args
        for cast in [user for user in gather.users if user.target in _CASTS]:
            if value(cast).itemsize < value(gather).itemsize:
                with graph.inserting_before(cast):
                    narrow = call(
                        graph, GATHER, call(graph, cast.target, shard, cast.args[1]), layout
                    )
                narrow.meta["stack_trace"] = gather.meta.get("stack_trace")
                cast.replace_all_uses_with(narrow)
                graph.erase_node(cast)
        if not gather.users:
            graph.erase_node(gather)


def _sum_before_scattering(graph: Graph) -> None:
    """Adds up the gradients of a weight that is read several times, and sends only the sum."""
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        terms = total.all_input_nodes
        scattered = all(term.target is SCATTER and len(term.users) == 1 for term in terms)
        if len(terms) == 2 and scattered and terms[0].args[1] == terms[1].args[1]:
            with graph.inserting_before(total):
                whole = call(graph, total.target, *(term.args[0] for term in terms))
                scatter = call(graph, SCATTER, whole, terms[0].args[1])
            for node in (whole, scatter):
                node.meta = terms[1].meta | {"val": value(node)}
            total.replace_all_uses_with(scatter)
            for node in (total, *terms):
                graph.erase_node(node)


def _gather_again_in_backward(graph: Graph) -> None:
    """Has backward recompute the gathered weights, and cheap ops on them, instead of saving them.

    Other work that reads a weight is never done again, unless the model checkpoints it. PyTorch
    would choose by size, so ranks with different batches would gather different weights.
    """
    weights: set[Node] = set()
    for node in graph.nodes:
        inputs = node.all_input_nodes
        reads = not weights.isdisjoint(inputs)
        if node.target in READS or (reads and weights.issuperset(inputs) and _is_cheap(node)):
            weights.add(node)
            node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=_LAST_REGION)
        elif reads and node.op != "output" and node.meta.get("recompute") not in _RECOMPUTED:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _is_cheap(node: Node) -> bool:
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_view = getattr(node.target, "is_view", False) or node.target is operator.getitem
    return (pointwise or is_view or node.target in _COPIES) and not order.is_random(node)
