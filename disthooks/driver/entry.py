"""What runs around a compiled graph that communicates. Inductor's generated code calls `wrap`."""

import copy
import functools
import json
from collections.abc import Sequence
from typing import Any

import torch

from comms import compat
from comms.agreement.ledger import Ledger
from comms.agreement.plan import Pipeline
from comms.agreement.proposal import PROGRAM
from comms.dispatch.communicator import Communicator, communicator_for
from comms.job import state
from comms.job.job import Attachment
from comms.text import warn
from comms.training.replicas.in_graph import Averaging, CompiledGraph, Slot
from comms.training.replicas.stateful import GraphStates, WarmUp
from comms.training.shards.ops import Blocks
from disthooks import pipeline
from disthooks.compat import unhooked
from disthooks.compat.tracing import ENTRY
from disthooks.driver import fallback
from disthooks.driver.runner import Runner, Settings
from disthooks.parallel.sharded import no_sync
from disthooks.parallel.sharded.directory import weight_of

# A refusal reaches the ranks of one more group in each round, and so all of a mesh of three
# dimensions. Any rank that it does not reach gets an error from the check.
_ROUNDS = 3
_groups = compat.groups


def wrap(call: CompiledGraph, description: str) -> CompiledGraph:
    """Wraps a compiled graph. `description` is the JSON that `Runner.finish` left in it."""
    return _Graph(call, json.loads(description)).run


class _Graph:
    """Settles the graph's form with the other ranks, and notes when an exception cuts it short."""

    def __init__(self, call: CompiledGraph, description: dict[str, Any]) -> None:
        self._description = description
        self._own = self._call = _averaging(call, description)
        self._communicator: Communicator | None = None  # of one group, once the form is settled
        self._counts: dict[Ledger, int] = {}  # how many collectives the graph runs on each group
        self._regrouped: dict[Ledger, int] = {}  # how many of those were joined or cut

    def run(self, arguments: list[Any]) -> Sequence[Any]:
        if first := self._description["first_weight"]:
            place, group = first
            if group in self._description["counts"] and (weight := weight_of(arguments[place])):
                state.current().attachment(Blocks).enter(group, weight.label)
        if not self._communicator or self._communicator.group() not in _groups():
            return self._run_first(arguments)
        return self._run(arguments)

    def _run(self, arguments: list[Any]) -> Sequence[Any]:
        starts = [ledger.next_position() for ledger in self._counts]
        for ledger, count in self._regrouped.items():
            ledger.forms.regrouped_until = ledger.next_position() + count
        try:
            return self._call(arguments)
        except BaseException:
            self._note_exception(starts)
            raise

    def _note_exception(self, starts: list[int]) -> None:
        """Marks the ledgers as interrupted if some, but not all, of the collectives started."""
        started = [ledger.cursor - at for ledger, at in zip(self._counts, starts, strict=True)]
        skipped = any(n < count for n, count in zip(started, self._counts.values(), strict=True))
        if skipped and (max(started) > 0 or any(ledger.replayed for ledger in self._counts)):
            for ledger in self._counts:
                ledger.interrupted = True

    def _run_first(self, arguments: list[Any]) -> Sequence[Any]:
        description = self._description
        if not description["counts"]:
            return self._call(arguments)
        communicators = {group: communicator_for(group) for group in description["counts"]}
        forms = [
            (communicators[group], form, n) for group, (form, n) in description["forms"].items()
        ]
        falls_back = description["source"] and not _accepted(forms)
        self._call, used = _fall_back(description) if falls_back else (self._own, description)
        self._regrouped = {} if falls_back else {each.ledger: count for each, _, count in forms}
        self._counts = {c.ledger: used["counts"].get(g, 0) for g, c in communicators.items()}
        self._communicator = next(iter(communicators.values()))
        results = self._run(arguments)
        if falls_back:  # Only now, since the check may yet find that the programs disagree.
            state.current().attachment(_FallBacks).report(
                description["where"], description["pipeline"][1]
            )
        return results


def _accepted(forms: list[tuple[Communicator, int, int]]) -> bool:
    """Proposes each group's form, and passes a refusal in one group on to the others."""
    accepted = True
    for number in range(_ROUNDS):
        asked = [
            (communicator, communicator.propose(PROGRAM, form if accepted else None, number))
            for communicator, form, _ in forms
        ]
        if not accepted:
            break
        accepted = all(communicator.answer_to(proposal) for communicator, proposal in asked)
    return accepted


def _fall_back(description: dict[str, Any]) -> tuple[CompiledGraph, dict[str, Any]]:
    """Compiles the graph again without the regrouping passes. Gives its description too."""
    module = fallback.from_text(description["source"])
    steps = tuple(pipeline.parse(description["plain_passes"]))
    settings = Settings(steps, reproduce=False, pipeline=Pipeline(*description["pipeline"]))
    runner = Runner(settings, module.graph, description["phase"])
    runner.stage("post")
    runner.finish()
    plain = module.graph.output_node().meta[ENTRY]
    module.recompile()
    compiled = unhooked.compile_graph(module)

    def call(arguments: list[Any]) -> Sequence[Any]:
        inputs, arguments[:] = arguments[:], []
        with torch.no_grad():
            return fallback.laid_out(compiled(*inputs), description.get("layouts", ()))

    return _averaging(call, plain), plain


def _averaging(call: CompiledGraph, description: dict[str, Any]) -> CompiledGraph:
    if not (description["slots"] or description["scatters"]):
        return call
    # Inductor later puts CUDA graphs into its runner object. A copy made now keeps the plain code.
    runner = getattr(call, "__self__", None)
    unrecorded = copy.copy(runner).call if runner else call
    slots = [Slot(*each) for each in description["slots"]]
    states = GraphStates(description["states"], [WarmUp(*w) for w in description["warm_ups"]])
    scatters = functools.partial(no_sync.decide, description["scatters"])
    return Averaging(call, unrecorded, slots, description["gradient_forms"], states, scatters)


class _FallBacks(Attachment):
    _reported = False

    def report(self, where: str, passes: Sequence[str]) -> None:
        if self._reported:
            return
        self._reported = True
        named = " and ".join(filter(None, (", ".join(passes[:-1]), *passes[-1:])))
        warn(
            "the ranks run the same collectives but their graphs differ, first around "
            f"{where or 'an unknown line'}, so such graphs run without {named}. "
            "The values are the same. To keep those passes, have all ranks read the same results "
            "and break the graph alike"
        )
