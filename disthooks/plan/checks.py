"""Writes the plan into the graph, as `comms::check` ops ahead of the collectives."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node

from comms.agreement.plan import Pipeline, Plan
from comms.codecs import depends_on_shapes
from comms.dispatch import ops
from disthooks.graph import order, values
from disthooks.graph.collectives import Collective, find_collectives
from disthooks.graph.emitting import respecify
from disthooks.plan.lineage import Lineage, Planned


def add_checks(graph: Graph, lineage: Lineage, pipeline: Pipeline, summary: dict[str, Any]) -> None:
    """Adds the checks, and turns each collective into one of our ops, which waits for its vote."""
    collectives = find_collectives(graph)
    region = order.regions(graph, collectives)
    openers: dict[int, Node] = {}
    for node, number in region.items():
        if node.op not in ("placeholder", "get_attr"):
            openers.setdefault(number, node)
    graph_summary: dict[str, Any] | None = summary
    by_rank_set = lineage.plan(collectives)
    for rank_set, planned in by_rank_set.items():
        batches = _batches(planned, region)
        for index, batch in enumerate(batches):
            entry, first = batch[0]
            anchor = next(
                (c.node for later in batches[index:] if (c := later[0][1])), graph.output_node()
            )
            if index == 0 and first and entry.numel is not None and region[anchor] == 0:
                anchor = openers[0]  # Ahead of all work, which can then be one CUDA graph.
            group = first.group if first else lineage.group_of(rank_set)
            plan = Plan([entry for entry, _ in batch], group, pipeline, graph_summary)
            graph_summary = None
            with graph.inserting_before(anchor):
                sizes = _run_time_sizes(first) if first and entry.numel is None else []
                values.call(graph, ops.CHECK, plan.to_text(), sizes, [])
    tags = {c.node: entry.tag or 1 for planned in by_rank_set.values() for entry, c in planned if c}
    for collective in collectives:
        if collective.node in tags:
            asynchronous = int(_spans_an_effect(collective, region))
            respecify(collective, tag=tags[collective.node], asynchronous=asynchronous)


def _spans_an_effect(collective: Collective, region: dict[Node, int]) -> bool:
    """Whether an op that may communicate runs between its start and its wait.

    A custom op that mutates is no fence at this stage, since PyTorch has wrapped it in a pure one.
    """
    node = collective.node
    while node is not collective.wait and not str(node.target).startswith("auto_functionalized"):
        node = node.next
    return node is not collective.wait or region[node] != region[collective.node]


def _batches(planned: Sequence[Planned], region: dict[Node, int]) -> list[list[Planned]]:
    """Groups the entries that share a check. A fence may communicate too, so it ends a batch."""
    batches: list[list[Planned]] = []
    for entry, collective in planned:
        previous = batches[-1][-1][1] if batches else None
        follows = previous and collective and region[previous.node] == region[collective.node]
        if not follows or entry.numel is None:
            batches.append([])
        batches[-1].append((entry, collective))
    return batches


def _run_time_sizes(collective: Collective) -> list[values.Size]:
    multiply = functools.partial(values.arithmetic, operator.mul)
    add = functools.partial(values.arithmetic, operator.add)
    skip = collective.kind == "all_to_all"
    numels = [functools.reduce(multiply, values.sizes(x)[skip:] or [1]) for x in collective.inputs]
    sizes = [functools.reduce(add, numels), *collective._splits_by_rank]
    if depends_on_shapes(collective.kind, collective._spec.codec):
        for shape in map(values.sizes, collective.inputs):
            sizes += [len(shape), *shape]
    return sizes
