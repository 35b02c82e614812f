"""The runner's last step: writes the plan into the graph, and chains all that communicates."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node

from comms import ops
from comms.agreement.plan import Segment
from disthooks.graph import order, values
from disthooks.graph.collectives import STOCK, STOCK_WAIT, Collective, find_collectives, respecify
from disthooks.graph.lineage import Lineage, Planned

_STARTS = {op: ops.RUN[kind] for kind, op in ops.START.items()}
_CHAINED = {ops.CHECK, ops.WAIT, *_STARTS, *_STARTS.values()}


def require_waits(graph: Graph, before: dict[Node, values.State]) -> None:
    """A pass that loses a wait would have the graph read a result that is still arriving."""
    waited = {state.args[0] for state in before.values() if state.target in (STOCK_WAIT, ops.WAIT)}
    for node in graph.nodes:
        if (node.target in STOCK or node.target in _STARTS) and (
            node in waited or node not in before
        ):
            readers = [user for user in node.users if user.target not in (STOCK_WAIT, *_CHAINED)]
            if readers or (not node.users and node.target in _STARTS):
                raise ValueError(f"{node} is a collective, so only its wait may read it")


def add_checks(graph: Graph, lineage: Lineage, pipeline: str, summary: dict[str, Any]) -> None:
    """Our own ops then carry every collective, so that each can wait for its vote."""
    collectives = find_collectives(graph)
    region = order.regions(graph, collectives)
    openers: dict[int, Node] = {}
    for node, number in region.items():
        if node.op not in ("placeholder", "get_attr"):
            openers.setdefault(number, node)
    graph_summary: dict[str, Any] | None = summary
    plan = lineage.plan(collectives)
    for circle, planned in plan.items():
        runs = _runs(planned, region)
        for index, run in enumerate(runs):
            entry, first = run[0]
            anchor = next(
                (c.node for later in runs[index:] if (c := later[0][1])), graph.output_node()
            )
            if index == 0 and first and entry.numel is not None and region[anchor] == 0:
                anchor = openers[0]  # Ahead of all work, which can then be one CUDA graph.
            group = first.group if first else lineage.group_of(circle)
            segment = Segment([entry for entry, _ in run], group, pipeline, graph_summary)
            graph_summary = None
            with graph.inserting_before(anchor):
                sizes = _run_time_sizes(first) if first and entry.numel is None else []
                values.call(graph, ops.CHECK, segment.to_text(), sizes, [])
    tags = {c.node: entry.tag or 1 for planned in plan.values() for entry, c in planned if c}
    for collective in collectives:
        if collective.node in tags:
            respecify(collective, tag=tags[collective.node])


def _runs(planned: Sequence[Planned], region: dict[Node, int]) -> list[list[Planned]]:
    """One check covers a run of entries. A fence may communicate too, so it ends a run."""
    runs: list[list[Planned]] = []
    for entry, collective in planned:
        previous = runs[-1][-1][1] if runs else None
        follows = previous and collective and region[previous.node] == region[collective.node]
        if not follows or entry.numel is None:
            runs.append([])
        runs[-1].append((entry, collective))
    return runs


def _run_time_sizes(collective: Collective) -> list[values.Size]:
    multiply = functools.partial(values.arithmetic, operator.mul)
    add = functools.partial(values.arithmetic, operator.add)
    skip = collective.kind == "all_to_all"
    numels = [functools.reduce(multiply, values.sizes(x)[skip:] or [1]) for x in collective.inputs]
    return [functools.reduce(add, numels), *collective._splits_by_rank]


def chain(graph: Graph) -> None:
    """Make each `comms` op depend on the one before, after joining starts to their waits."""
    for start in starts(graph):
        # One call is cheaper than two, where there is no work to hide behind.
        if start.target in _STARTS and not order.hides_behind_work(start, next(iter(start.users))):
            join(start)
    previous = None
    for node in list(graph.nodes):
        if node.target in _CHAINED:
            # AOTInductor cannot pass an empty list to a collective, so the first follows its input.
            after = [_as_tensor(previous)] if previous else node.all_input_nodes[:1]
            if previous or node.target is not ops.CHECK:
                node.update_arg(len(node.args) - 1, after)
            previous = node


def starts(graph: Graph) -> list[Node]:
    """The collectives, ours or PyTorch's, whose one reader is their wait."""
    found = (node for node in graph.nodes if node.target in STOCK or node.target in _STARTS)
    return [n for n in found if [user.target for user in n.users] in ([STOCK_WAIT], [ops.WAIT])]


def join(start: Node) -> None:
    """Wait for a collective as soon as it has started. One of ours becomes a single op."""
    (wait,) = start.users
    start.append(wait)
    if start.target in _STARTS:
        wait.target, wait.args = _STARTS[start.target], start.args
        wait.meta = {**start.meta, "val": wait.meta["val"]}
        start.graph.erase_node(start)


def _as_tensor(node: Node) -> Node:
    if not isinstance(values.value(node), list):
        return node
    # Reuse its first result's node: an exported program cannot be saved with two for one result.
    result = min((user for user in node.users if user.target is operator.getitem), default=None)
    result = result or values.call(node.graph, operator.getitem, node, 0)
    node.append(result)
    return result
