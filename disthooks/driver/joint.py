"""Runs the passes that decide what a forward graph saves, before the backward is split off."""

import time
from dataclasses import replace

from torch.fx import Graph

from disthooks import pipeline
from disthooks.compat import tracing
from disthooks.context import PassContext
from disthooks.driver.runner import Settings
from disthooks.errors import PassError
from disthooks.graph import values
from disthooks.graph.collectives import OPTIONS
from disthooks.graph.origin import ORIGINS
from disthooks.graph.validation import normalize, validate
from disthooks.instruments import PassInfo
from disthooks.passes.replication import behind_tangents

_ADDED = "disthooks_added_to_joint"  # in the meta of a node, which both halves keep


def run(settings: Settings, graph: Graph) -> None:
    """To the forward and the backward graph, the new collectives are the program's own."""
    for index, step in enumerate(settings.steps):
        if step.family not in pipeline.JOINT or not behind_tangents(graph):
            continue
        ctx = PassContext(graph, step.stage, "joint", -1, step.name)
        info = PassInfo(step.name, step.stage, ctx.phase, ctx.graph_id, ctx.rank, index)
        if False in [each.should_run(graph, info) is not False for each in settings.instruments]:
            continue
        normalize(graph)
        for instrument in settings.instruments:
            instrument.before(graph, info)
        before, started = values.states(graph), time.perf_counter()
        try:
            step.run(graph, ctx)
            ctx._editor.finish()
            validate(graph, before)
        except Exception as cause:
            message = f"pass {step.name!r} on rank {ctx.rank}, in a joint graph, raised {cause!r}"
            raise tracing.unwrappable(PassError, message, cause) from cause
        for node in (node for node in graph.nodes if node not in before):
            node.meta[_ADDED] = True
        for node in graph.nodes:  # Each half numbers its collectives, and gives them to all passes.
            node.meta.pop(ORIGINS, None)
            node.meta.pop(OPTIONS, None)
        for instrument in settings.instruments:
            instrument.after(graph, replace(info, seconds=time.perf_counter() - started))


def drop_copies(backward: Graph) -> None:
    """Erases the added collectives and assertions that only the forward graph needs.

    PyTorch copies each op with an effect into the backward graph too, if its inputs were saved.
    """
    own = behind_tangents(backward)
    for node in reversed(backward.nodes):
        if node.op == "call_function" and _ADDED in node.meta and not (node.users or node in own):
            backward.erase_node(node)
