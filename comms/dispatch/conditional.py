"""Collectives that run only some of the time: those of gradients, which `no_sync` keeps local.

Each of them lists the slots, or gradients, that it depends on. Whoever calls the graph says which
slots are live in this call. The other gradients pass through as they are.
"""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from comms.agreement.plan import Entry, Plan
from comms.dispatch.bound import BoundSpec
from comms.shapes import result_shapes
from comms.transport.base import Outcome, then


class Selection:
    """A graph's plans and collectives, narrowed to one set of live slots."""

    def __init__(self) -> None:
        self.labels: dict[int, str] = {}  # the live slots, with the names that the ranks compare
        self.forms: dict[int, int] = {}  # for each, a digest of the buckets that its group accepted
        self._narrowed: dict[Plan, Plan | None] = {}
        self._bound: dict[BoundSpec, tuple[BoundSpec, list[int]]] = {}
        self._wider: dict[object, Selection] = {}

    def plus(self, labels: dict[int, str]) -> "Selection":
        """These slots and more. Equal `labels` give the same object, whose plans need no vote."""
        if labels and (key := tuple(labels.items())) not in self._wider:
            self._wider[key] = Selection()
            self._wider[key].labels = self.labels | labels
        return self._wider[key] if labels else self

    def narrow(self, plan: Plan) -> Plan | None:
        if plan not in self._narrowed:
            entries = [actual for entry in plan.entries if (actual := self._entry(entry))]
            narrowed = Plan(entries, plan.group, plan.pipeline) if entries else None
            self._narrowed[plan] = narrowed
        return self._narrowed[plan]

    def _entry(self, entry: Entry) -> Entry | None:
        if not entry.slots:
            return entry
        if not (live := self._live(entry.slots)):
            return None
        actual = replace(entry, names=tuple(self.labels[entry.slots[index]] for index in live))
        if not entry.direct:
            actual = replace(actual, slots=())
        elif entry.parts:
            parts = tuple(entry.parts[index] for index in live)
            widths = tuple(entry.widths[index] for index in live if entry.widths)
            actual = replace(
                actual, numel=sum(parts), parts=parts if len(parts) > 1 else (), widths=widths
            )
        return actual

    def remainder(self, bound: BoundSpec) -> tuple[BoundSpec, list[int]]:
        """The collective narrowed to its live slots, and their places among its inputs."""
        if bound not in self._bound:
            spec, live = replace(bound.spec, slots=""), self._live(bound.spec.slot_numbers)
            if spec.direct:
                bits = (spec.donated >> old & 1 for old in live)
                spec = replace(spec, donated=sum(bit << new for new, bit in enumerate(bits)))
            self._bound[bound] = (BoundSpec(spec) if live else bound, live)
        return self._bound[bound]

    def _live(self, slots: Sequence[int]) -> list[int]:
        return [index for index, slot in enumerate(slots) if slot in self.labels]


class GraphCall:
    """One call of a graph with conditional collectives."""

    def __init__(
        self, selection: Selection, prepare: Mapping[int, Callable[[Tensor], Tensor]]
    ) -> None:
        """`prepare` gives what to send for those live gradients that do not go as they are."""
        self.selection, self.prepare = selection, prepare
        # For the gradients of sharded weights whose slots are not live: what takes each.
        self.withhold: Mapping[int, Callable[[Tensor], None]] = {}
        self.kept: dict[int, Tensor] = {}  # local gradients, where hooks rewrote the all-reduce
        # By the text of a state's declaration: what copies its present value, and its next value.
        self.states: Mapping[str, Callable[[], Tensor]] = {}
        self.next_states: dict[str, Tensor] = {}

    def start(self, bound: BoundSpec, inputs: list[Tensor], splits: Sequence[int]) -> Outcome:
        spec = bound.spec
        actual, live = self.selection.remainder(bound)
        if not spec.direct:
            if live:
                return actual.start(inputs, splits)
            return [inputs[0].new_zeros(shape) for shape in result_shapes(inputs, spec, splits)]
        if len(live) == len(inputs) and not self.prepare:
            return actual.start(inputs, splits)
        if spec.kind == "reduce_scatter":
            return self._scatter(bound, inputs)
        scale = spec.size if spec.op == "sum" else 1  # The graph has divided them already.
        results = [x if spec.donated >> i & 1 else x.clone() for i, x in enumerate(inputs)]
        for index, slot in enumerate(spec.slot_numbers):
            if scale > 1 and (slot not in self.selection.labels or slot in self.prepare):
                results[index].mul_(scale)
            if slot in self.prepare:
                prepared = self.prepare[slot](results[index])
                results[index] = prepared.div_(scale) if scale > 1 else prepared
        if not live:
            return results
        outcome = actual.start([results[index] for index in live], splits, (1 << len(live)) - 1)
        return then(outcome, functools.partial(_put, results, live))

    def _scatter(self, bound: BoundSpec, inputs: list[Tensor]) -> Outcome:
        """A gradient that is withheld has zeros for its result."""
        (actual, live), sent, results = self.selection.remainder(bound), [], []
        shapes = result_shapes(inputs, bound.spec, ())
        for slot, gradient, shape in zip(bound.spec.slot_numbers, inputs, shapes, strict=True):
            if slot in self.selection.labels:
                sent.append(self.prepare[slot](gradient) if slot in self.prepare else gradient)
                results.append(sent[-1])
            else:
                self.withhold[slot](gradient)
                results.append(gradient.new_zeros(shape))
        if not live:
            return results
        return then(actual.start(sent, ()), functools.partial(_put, results, live))

    def take_in(self, gradient: Tensor, slot: int) -> Tensor:
        """Runs `comms::gradient`, ahead of an all-reduce that a hook has rewritten.

        The hook's ops may not pass an unaveraged gradient through, so this keeps a copy of one.
        """
        if slot in self.prepare:
            return self.prepare[slot](gradient)
        if slot not in self.selection.labels:
            self.kept[slot] = gradient.clone(memory_format=torch.contiguous_format)
        return gradient.clone(memory_format=torch.contiguous_format)


def _put(results: list[Tensor], places: list[int], means: list[Tensor]) -> list[Tensor]:
    by_place = dict(zip(places, means, strict=True))
    return [by_place.get(index, result) for index, result in enumerate(results)]


class _ThreadState(threading.local):
    call: GraphCall | None = None


this_thread = _ThreadState()


def current() -> GraphCall:
    """The running call of a graph. If nothing has wrapped the graph, no slot is live."""
    return this_thread.call or GraphCall(Selection(), {})
