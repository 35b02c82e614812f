"""Runs the passes that decide what a forward graph saves, before the backward is split off."""

import time
from collections.abc import Container
from dataclasses import replace

from torch.fx import Graph, Node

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

_CHECKPOINT_TAGS = ("recompute", "ac_graph_id")


def run(settings: Settings, graph: Graph) -> None:
    """To the forward and the backward graph, the new collectives are the program's own."""
    inputs = graph.find_nodes(op="placeholder")
    if not any("tangents" in str(node.target) for node in inputs):
        return
    for index, step in enumerate(settings.steps):
        if step.family not in pipeline.JOINT:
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
        _prepare_new_nodes(graph, before)
        for instrument in settings.instruments:
            instrument.after(graph, replace(info, seconds=time.perf_counter() - started))


def _prepare_new_nodes(graph: Graph, before: Container[Node]) -> None:
    """Each new node is checkpointed as its first reader is, and has no lineage yet."""
    for node in reversed(graph.nodes):
        if node in before:
            continue
        node.meta.pop(ORIGINS, None)
        node.meta.pop(OPTIONS, None)
        if reader := min(node.users, default=None):
            node.meta.update({k: reader.meta[k] for k in _CHECKPOINT_TAGS if k in reader.meta})
