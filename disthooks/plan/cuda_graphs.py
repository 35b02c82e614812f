"""Readies a graph's collectives for being recorded into CUDA graphs.

Inductor cuts a graph at each node that it cannot record. A recording must not end while a
collective is under way, and a replayed start would leave its wait nothing to pick up.
"""

import itertools
from dataclasses import replace

from torch.fx import Graph, Node

from comms.dispatch import ops
from comms.spec import parse_spec
from comms.text import warn_once
from disthooks.compat import capture
from disthooks.graph import order
from disthooks.graph.values import value
from disthooks.plan import chain

_LATE_CHECK = "the check of a collective that is symbolic, dropped, or behind a side effect"


def prepare(graph: Graph, averages: bool) -> None:
    """Runs after the checks are added. `averages` is true for data_parallel's backward graph."""
    if not capture.is_on():
        return
    starts = [node for node in chain.starts(graph) if _is_recorded(node)]
    for start in starts:
        if start.target in ops.START.values():
            start.update_arg(1, str(replace(parse_spec(str(start.args[1])), recorded=1)))
    if not starts:
        return
    if not capture.can_cut():
        if averages or graph.find_nodes(op="call_function", target=ops.CHECK):
            warn_once(
                "with graph_partition off, the agreement check and data_parallel keep Inductor "
                f"from using CUDA graphs. Set {capture.CUT_SETTING} = True"
            )
    elif cuts := _cuts(graph):
        _report(cuts, any(order.hides_behind_work(each, next(iter(each.users))) for each in starts))
        for start in starts:
            chain.join(start)


def _is_recorded(start: Node) -> bool:
    return capture.records(value(start.all_input_nodes[0]).device)


def _cuts(graph: Graph) -> list[Node]:
    """The nodes at which Inductor cuts the recording. Leading checks run before it starts."""
    work = (node for node in graph.nodes if node.op == "call_function")
    rest = itertools.dropwhile(lambda node: node.target is ops.CHECK, work)
    return [node for node in rest if capture.leaves_out(node)]


def _report(cuts: list[Node], overlapped: bool) -> None:
    ours = any(node.target is ops.CHECK for node in cuts)
    loss = ", so its collectives do not overlap with work" if overlapped else ""
    if ours or overlapped:
        warn_once(f"{_LATE_CHECK if ours else cuts[0].target} cuts a CUDA graph in pieces{loss}")
