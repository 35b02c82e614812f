"""Takes one graph through a pipeline: checks it after each pass, and tells who is watching."""

import itertools
import re
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch.fx import Graph, Node

from comms.agreement.plan import Pipeline
from comms.job import state
from comms.text import log, warn_once
from comms.training.replicas.in_graph import Slot
from comms.training.replicas.stateful import WarmUp
from disthooks import pipeline
from disthooks.compat import tracing
from disthooks.context import PassContext
from disthooks.driver import fallback, kept_weights, no_collectives
from disthooks.driver.recording import Recorder, write_reproducer
from disthooks.errors import PassError
from disthooks.graph import moving, values
from disthooks.graph import state as pass_states
from disthooks.graph.collectives import LIBRARIES, OPTIONS, OURS, Collective, find_collectives
from disthooks.graph.validation import normalize, validate
from disthooks.instruments import Instrument, PassInfo
from disthooks.parallel.replicated import gradients
from disthooks.parallel.sharded import collectives as sharded
from disthooks.pipeline import Step
from disthooks.plan import chain, checks, cuda_graphs, form
from disthooks.plan.lineage import Lineage

_graph_ids = itertools.count()
_AFTER_REWRITING = (
    "Earlier passes have rewritten this graph's collectives, so one may carry several tensors, and "
    "its `wait` gives a list. If the pass expects otherwise, loop over each collective's `parts` "
    'and change it with ctx.update and ctx.replace, or register the pass with before="bucket"'
)
_NO_TENSOR = "A node is not a tensor. Compute with it through ctx.call(function, node)"
_GUARDED = (
    "ctx.call in the pass {name!r} has added the guard {guard}, so the graph compiles again for "
    "sizes that fail it. Use x.shape[0] rather than len(x), and pass computed sizes through "
    "comms.unknown_size"
)


@dataclass(frozen=True)
class Settings:
    """What a runner does to each graph."""

    steps: tuple[Step, ...]
    instruments: tuple[Instrument, ...] = ()
    dump_dir: Path | None = None
    check_ranks: bool = True
    reproduce: bool = True  # whether a failing pass leaves a reproducer
    pipeline: Pipeline | None = None  # as errors give it, where `steps` are only its rest


class Runner:
    """Takes one graph through `stage("pre")`, `stage("post")` and `finish()`."""

    def __init__(
        self,
        settings: Settings,
        graph: Graph,
        phase: str,
        outermost: bool = True,
        replaying: dict[str, Any] | None = None,
    ) -> None:
        """`replaying` is the dumped record of a graph that has been through a pipeline before."""
        self._settings, self._graph, self._phase = settings, graph, phase
        self._id = replaying["graph"] if replaying else next(_graph_ids)
        self._pipeline = settings.pipeline or pipeline.summary(settings.steps)
        normalize(graph)
        self._outermost = outermost
        self._first_weight = sharded.first_weight(graph, phase == "backward")
        sharded.expand(graph)
        if outermost and phase == "backward":
            gradients.average(graph)
        self._plain_form: list[form.Item] | None = None  # as the first regrouping pass found it
        self._plain_graph: dict[Node, values.State] | None = None  # None if a hook has changed it
        collectives = find_collectives(graph)
        pass_states.name_gradients(collectives)
        self._lineage = Lineage(collectives)
        self._before = _totals(collectives)
        self._job = state.attach()
        if self._job:
            no_collectives.saw(self._job, len(collectives))
        self._recorder = None
        if settings.dump_dir or tracing.torch_trace_is_on():
            again = replaying["recompile"] if replaying else tracing.is_recompile()
            self._recorder = Recorder(settings.dump_dir, settings.steps, self._id, phase, again)
        self._observe("input", "pre")

    def stage(self, stage: str, others: Callable[[Graph], None] | None = None) -> None:
        # Inductor sorts the graph only at the end, so its own passes and others' need not.
        if stage == "post":
            moving.sort(self._graph)
            self._observe("inductor", stage)
        if others:
            others(self._graph)
            moving.sort(self._graph)
            self._observe("other libraries", stage)
        if self._recorder:
            self._recorder.save_graph(stage, self._graph)
        for index, step in enumerate(self._settings.steps):
            if step.stage == stage:
                self._run(step, index)

    def finish(self) -> None:
        """Put what run time needs into the graph, whatever the pipeline was."""
        graph, started = self._graph, time.perf_counter()
        warm_ups = pass_states.take_warm_ups(graph)
        slots = gradients.make_conditional(graph)
        is_whole_backward = self._outermost and self._phase == "backward"
        scatters = sharded.make_conditional(graph) if is_whole_backward else []
        kept_weights.settle(graph, self._settings.steps)
        collectives = find_collectives(graph)
        if self._outermost:
            description = self._describe(collectives, slots, warm_ups)
            graph.output_node().meta[tracing.ENTRY] = description | {"scatters": scatters}
        if self._settings.check_ranks:
            totals = {"before": self._before, "after": _totals(collectives)}
            checks.add_checks(
                graph, self._lineage, self._pipeline, {"phase": self._phase, **totals}
            )
        cuda_graphs.prepare(graph, bool(slots or scatters))
        chain.chain(graph)
        pass_states.write_early(graph)
        if self._recorder:
            self._recorder.finish(graph, time.perf_counter() - started)

    def _describe(
        self, collectives: list[Collective], slots: list[Slot], warm_ups: list[WarmUp]
    ) -> dict[str, Any]:
        """What `entry.py` needs. Ranks that are not checked settle nothing."""
        checked = collectives if self._settings.check_ranks else []
        items = form.program_form(checked)
        forms = form.regrouped(self._plain_form or items, items)
        changed = (c for c in checked if set(c._origin.changed_by) & set(pipeline.REGROUPING))
        built_in = (step for step in self._settings.steps if step.built_in)
        return {
            "wrapper": f"{__package__}.entry",
            "slots": slots,
            "states": pass_states.declarations(self._graph),
            "warm_ups": warm_ups,
            "gradient_forms": gradients.gradient_forms(checked, [slot.argument for slot in slots]),
            "counts": Counter(item.group for item in items),
            "forms": forms,
            "first_weight": self._first_weight,
            "source": fallback.to_text(self._plain_graph) if forms and self._plain_graph else None,
            "where": next((each.source for each in changed), ""),
            "phase": self._phase,
            "pipeline": self._pipeline,
            "plain_passes": ",".join(str(s) for s in built_in if s.name not in pipeline.REGROUPING),
        }

    def _run(self, step: Step, index: int) -> None:
        graph, instruments = self._graph, self._settings.instruments
        ctx = PassContext(graph, step.stage, self._phase, self._id, step.name)
        info = PassInfo(step.name, step.stage, self._phase, self._id, ctx.rank, index)
        # Every instrument is asked, even after one has said no.
        if False in [instrument.should_run(graph, info) is not False for instrument in instruments]:
            return
        for instrument in instruments:
            instrument.before(graph, info)
        before, started = values.states(graph), time.perf_counter()
        if step.family in pipeline.REGROUPING and self._plain_form is None:
            self._plain_form = form.program_form(ctx.collectives())
            self._plain_graph = None if self._lineage.has_gaps else before
        problem = "raised"
        try:
            result = step.run(graph, ctx)
            problem = "left a broken graph:"
            if isinstance(result, Graph) and result is not graph:
                raise TypeError("it returned a new graph; a pass changes its graph in place")
            ctx._editor.sort(always=step.is_inductors)  # Inductor would sort behind such a pass.
            ctx._editor.finish()
            validate(graph, before)
            collectives = find_collectives(graph)
        except Exception as cause:
            error = self._failure(step, ctx, problem, cause, before)
            for instrument in instruments:
                instrument.failed(graph, replace(info, error=error))
            raise error from cause
        seconds = time.perf_counter() - started
        if guards := ctx._editor.guards:
            warn_once(_GUARDED.format(name=step.name, guard=guards[0]))
        # Falling back cannot run a user's hook again.
        if self._plain_graph and not step.built_in and values.has_changed(graph, before, OPTIONS):
            self._plain_graph = None
        self._observe(step.name, step.stage, collectives, seconds, ctx)
        if ctx._counts:
            log.debug("%s on graph %d: %s", step.name, self._id, dict(ctx._counts))
        info = replace(info, seconds=seconds, counts=dict(ctx._counts), skipped=tuple(ctx._skipped))
        for instrument in instruments:
            instrument.after(graph, info)

    def _observe(
        self,
        name: str,
        stage: str,
        collectives: list[Collective] | None = None,
        seconds: float = 0.0,
        ctx: PassContext | None = None,
    ) -> None:
        collectives = collectives or find_collectives(self._graph)
        self._lineage.update(name, collectives)
        gradients.mark_added(self._graph, collectives)
        if self._recorder:
            plan = self._lineage.plan(collectives)
            self._recorder.step(name, stage, self._graph, plan, seconds, ctx)

    def _failure(
        self,
        step: Step,
        ctx: PassContext,
        what: str,
        cause: Exception,
        before: dict[Node, values.State],
    ) -> PassError:
        message = f"pass {step.name!r} on rank {ctx.rank}, graph {self._id} ({self._phase}), "
        message += f"{what} {_summary(cause)}"
        rewritten = any(node.target in OURS for node in before.values())
        if rewritten and not (step.built_in or ctx._knows_buckets):
            message += f"\n{_AFTER_REWRITING}"
        if isinstance(cause, TypeError | AttributeError) and re.search(r"\bNode\b", str(cause)):
            message += f"\n{_NO_TENSOR}"
        if self._job:
            self._job.reporter.pass_failed(f"PassError: {message}"[:500])
        if self._recorder:
            self._recorder.fail(step.name, message)
        if self._settings.reproduce:
            folder = write_reproducer(
                self._settings.dump_dir, step, self._id, self._phase, before, message
            )
            if folder:
                message += f"\nTo run it again on this graph alone: disthooks replay {folder}"
        return tracing.unwrappable(PassError, message, cause)


def _totals(collectives: Sequence[Collective]) -> dict[str, Any]:
    """The number of collectives, and their bytes. Symbolic sizes count as 0."""
    return {"collectives": len(collectives), "bytes": sum(c._wire_bytes or 0 for c in collectives)}


def _summary(error: Exception) -> str:
    """The error's text and its line in the user's code, since Dynamo shortens tracebacks."""
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(LIBRARIES)
    ]
    where = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"
