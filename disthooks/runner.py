"""Takes one graph through a pipeline: checks it after each pass, and tells who is watching."""

import itertools
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch.fx import Graph, Node

from comms import session
from comms.text import log
from comms.training.averaging import Slot
from disthooks import fallback, pipeline, silence
from disthooks.compat import tracing
from disthooks.context import PassContext
from disthooks.dump.writer import Recorder, write_reproducer
from disthooks.errors import PassError
from disthooks.graph import cuda_graphs, form, gradients, order, seal, values
from disthooks.graph.collectives import LIBRARIES, Collective, collapse_waits, find_collectives
from disthooks.graph.lineage import Lineage
from disthooks.instruments import Instrument, PassInfo
from disthooks.pipeline import Step

_graph_ids = itertools.count()


@dataclass(frozen=True)
class Settings:
    steps: tuple[Step, ...]
    instruments: tuple[Instrument, ...] = ()
    dump_dir: Path | None = None
    check_ranks: bool = True
    reproduce: bool = True  # whether a failing pass leaves a reproducer
    text: str | None = None  # the pipeline as errors give it, where `steps` are only its rest


class Run:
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
        self._text = settings.text or pipeline.to_text(settings.steps)
        collapse_waits(graph)
        self._outermost = outermost
        if outermost and phase == "backward":
            gradients.average(graph)
        self._plain_form: list[form.Item] | None = None  # as the first regrouping pass found it
        self._plain_graph: dict[Node, values.State] | None = None  # None if a hook has changed it
        collectives = find_collectives(graph)
        self._lineage = Lineage(collectives)
        self._before = _totals(collectives)
        self._session = session.attach()
        if self._session:
            silence.saw(self._session, len(collectives))
        self._recorder = None
        if settings.dump_dir or tracing.torch_trace_is_on():
            again = replaying["recompile"] if replaying else tracing.is_recompile()
            self._recorder = Recorder(settings.dump_dir, settings.steps, self._id, phase, again)
        self._observe("input", "pre")

    def stage(self, stage: str, others: Callable[[Graph], None] | None = None) -> None:
        # Inductor sorts the graph only after both slots, so its passes and others' need not.
        if stage == "post":
            order.sort(self._graph)
            self._observe("inductor", stage)
        if others:
            others(self._graph)
            order.sort(self._graph)
            self._observe("other libraries", stage)
        if self._recorder:
            self._recorder.save_graph(stage, self._graph)
        for index, step in enumerate(self._settings.steps):
            if step.stage == stage:
                self._run(step, index)

    def seal(self) -> None:
        """Put what run time needs into the graph, whatever the pipeline was."""
        graph, started = self._graph, time.perf_counter()
        slots = gradients.make_conditional(graph)
        collectives = find_collectives(graph)
        if self._outermost:
            graph.output_node().meta[tracing.ENTRY] = self._describe(collectives, slots)
        if self._settings.check_ranks:
            totals = {"before": self._before, "after": _totals(collectives)}
            seal.add_checks(graph, self._lineage, self._text, {"phase": self._phase, **totals})
        cuda_graphs.prepare(graph, bool(slots))
        seal.chain(graph)
        if self._recorder:
            self._recorder.finish(graph, time.perf_counter() - started)

    def _describe(self, collectives: list[Collective], slots: list[Slot]) -> dict[str, Any]:
        """What `disthooks.entry` needs. Ranks that are not checked settle nothing."""
        checked = collectives if self._settings.check_ranks else []
        items = form.program_form(checked)
        forms = form.regrouped(self._plain_form or items, items)
        changed = (c for c in checked if set(c._origin.changed_by) & set(fallback.REGROUPING))
        return {
            "slots": slots,
            "gradient_forms": form.gradient_forms(checked, [slot.argument for slot in slots]),
            "counts": Counter(item.group for item in items),
            "forms": forms,
            "source": fallback.to_text(self._plain_graph) if forms and self._plain_graph else None,
            "where": next((each.source for each in changed), ""),
            "phase": self._phase,
            "pipeline": self._text,
            "passes": ",".join(str(step) for step in self._settings.steps if step.built_in),
        }

    def _run(self, step: Step, index: int) -> None:
        graph, instruments = self._graph, self._settings.instruments
        ctx = PassContext(graph, step.stage, self._phase, self._id)
        info = PassInfo(step.name, step.stage, self._phase, self._id, ctx.rank, index)
        # Every instrument is asked, even after one has said no.
        if False in [instrument.should_run(graph, info) is not False for instrument in instruments]:
            return
        for instrument in instruments:
            instrument.before(graph, info)
        before, started = values.snapshot(graph), time.perf_counter()
        if step.name in fallback.REGROUPING and self._plain_form is None:
            self._plain_form = form.program_form(ctx.collectives())
            self._plain_graph = None if self._lineage.has_gaps else before
        problem = "raised"
        try:
            result = step.run(graph, ctx)
            problem = "left a broken graph:"
            if isinstance(result, Graph) and result is not graph:
                raise TypeError("it returned a new graph; a pass changes its graph in place")
            self._validate(step, ctx, before)
        except Exception as cause:
            error = self._failure(step, ctx, problem, cause, before)
            for instrument in instruments:
                instrument.failed(graph, replace(info, error=error))
            raise error from cause
        seconds = time.perf_counter() - started
        self._observe(step.name, step.stage, seconds, ctx)
        if ctx._counts:
            log.debug("%s on graph %d: %s", step.name, self._id, dict(ctx._counts))
        info = replace(info, seconds=seconds, counts=dict(ctx._counts), skipped=tuple(ctx._skipped))
        for instrument in instruments:
            instrument.after(graph, info)

    def _validate(self, step: Step, ctx: PassContext, before: dict[Node, values.State]) -> None:
        graph = self._graph
        ctx._sort()
        graph.lint()
        nodes = list(graph.nodes)
        if nodes[-1].op != "output" or len(graph.find_nodes(op="output")) != 1:
            raise ValueError("the graph must end in its one output node")
        if graph.find_nodes(op="placeholder") != [
            node for node in before if node.op == "placeholder"
        ]:
            raise ValueError("the graph's inputs changed")
        if not step.built_in:  # Those keep the values up themselves.
            collapse_waits(graph)
            values.refresh(graph, before)
            seal.require_waits(graph, before)
            if self._plain_graph and values.has_changed(graph, before):
                self._plain_graph = None

    def _observe(
        self, name: str, stage: str, seconds: float = 0.0, ctx: PassContext | None = None
    ) -> None:
        collectives = find_collectives(self._graph)
        self._lineage.update(name, collectives)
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
        if self._session:
            self._session.reporter.pass_failed(f"PassError: {message}"[:500])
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
    """Symbolic sizes count as no bytes."""
    return {"collectives": len(collectives), "bytes": sum(c._wire_bytes or 0 for c in collectives)}


def _summary(error: Exception) -> str:
    """With the place in the user's code, as Dynamo shortens tracebacks."""
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(LIBRARIES)
    ]
    where = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"
