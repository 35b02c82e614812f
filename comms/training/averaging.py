"""Decides, each time a backward graph runs, which of its gradients it averages.

The graph knows a gradient only as a slot: the place of its parameter among the forward graph's
arguments. Autograd says which parameter that is in this run, so one graph serves many blocks, a
plain model, `no_sync` and `autograd.grad`. A gradient that is not averaged passes through as it is.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comms import compat, runtime
from comms.agreement.forms import GRADIENTS
from comms.agreement.plan import Entry, Segment, digest
from comms.lane import Lane
from comms.runtime import Route
from comms.shapes import result_shapes
from comms.training.parameter import REFUSED, UNHOOKED, Piece, Tracked, inverse
from comms.training.replica import by_parameter
from comms.transport.base import Outcome, finally_

Call = Callable[[list[Any]], Sequence[Any]]
_MOST_CHOICES = 4096


class Slot(NamedTuple):
    argument: int
    result: int  # its place among the backward graph's results
    group: str
    order: list[int]  # its parameter's `memory_order`


class _Choice:
    """A graph's plan and routes, for one set of parameters to average."""

    def __init__(self, labels: dict[int, str]) -> None:
        self.labels = labels  # by slot
        self.digests: dict[Lane, int] = {}  # of the groups that accepted it
        self.forms: dict[int, int] = {}  # the same by slot
        self.refused_in: object = None  # the replica's `era`, if a group refused it
        self._segments: dict[Segment, Segment | None] = {}
        self._routes: dict[Route, tuple[Route, list[int]]] = {}
        self._tags: dict[tuple[int, tuple[int, ...]], int] = {}

    def holds(self, live: dict[int, Tracked]) -> bool:
        """Whether it may run without asking the other ranks again."""
        if self.refused_in and self.refused_in != _era(live):
            return False
        return all(live[slot].form == form for slot, form in self.forms.items())

    def plan(self, segment: Segment) -> Segment | None:
        if segment not in self._segments:
            entries = [actual for entry in segment.entries if (actual := self._entry(entry))]
            narrowed = Segment(entries, segment.group, segment.pipeline) if entries else None
            self._segments[segment] = narrowed
        return self._segments[segment]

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
            actual = replace(actual, numel=sum(parts), parts=parts if len(parts) > 1 else ())
        self._tags[entry.tag or 1, entry.slots] = actual.tag or 1
        return actual

    def route(self, route: Route) -> tuple[Route, list[int]]:
        """The route of what is left of a collective, and the places of its live slots."""
        if route not in self._routes:
            spec, live = route.spec, self._live(route.spec.slot_numbers)
            spec = replace(spec, tag=self._tags.get((spec.tag, spec.slot_numbers), 0), slots="")
            if spec.direct:
                bits = (spec.donated >> old & 1 for old in live)
                spec = replace(spec, donated=sum(bit << new for new, bit in enumerate(bits)))
            self._routes[route] = (Route(spec) if live else route, live)
        return self._routes[route]

    def _live(self, slots: Sequence[int]) -> list[int]:
        return [index for index, slot in enumerate(slots) if slot in self.labels]


def _era(live: dict[int, Tracked]) -> object:
    return next(iter(live.values())).replica.era


class Binding:
    """One run of a backward graph."""

    def __init__(self, choice: _Choice, pieces: dict[int, tuple[Tracked, Piece]]) -> None:
        self.choice, self.pieces = choice, pieces
        live = (slot for slot in choice.labels if pieces[slot][0].needs_preparing())
        self.to_prepare = set(live)
        self.kept: dict[int, Tensor] = {}  # local gradients, where hooks rewrote the all-reduce

    def start(self, route: Route, inputs: list[Tensor], splits: Sequence[int]) -> Outcome:
        spec = route.spec
        actual, live = self.choice.route(route)
        if not spec.direct:
            if live:
                return actual.start(inputs, splits)
            return [inputs[0].new_zeros(shape) for shape in result_shapes(inputs, spec, splits)]
        if len(live) == len(inputs) and not self.to_prepare:
            return actual.start(inputs, splits)
        scale = spec.size if spec.op == "sum" else 1  # The graph has divided them already.
        results = [x if spec.donated >> i & 1 else x.clone() for i, x in enumerate(inputs)]
        for index, slot in enumerate(spec.slot_numbers):
            if scale > 1 and (slot not in self.choice.labels or slot in self.to_prepare):
                results[index].mul_(scale)
            if slot in self.to_prepare:
                prepared = self._prepare(results[index], slot)
                results[index] = prepared.div_(scale) if scale > 1 else prepared
        if not live:
            return results
        outcome = actual.start([results[index] for index in live], splits, (1 << len(live)) - 1)
        return finally_(outcome, functools.partial(_put, results, live))

    def take_in(self, gradient: Tensor, slot: int) -> Tensor:
        """Ahead of collectives that a hook has rewritten, which may not pass a gradient through."""
        if slot in self.to_prepare:
            return self._prepare(gradient, slot)
        if slot not in self.choice.labels:
            self.kept[slot] = gradient.clone(memory_format=torch.contiguous_format)
        return gradient.clone(memory_format=torch.contiguous_format)

    def _prepare(self, gradient: Tensor, slot: int) -> Tensor:
        tracked, piece = self.pieces[slot]
        return tracked.prepare(gradient, piece)


def _put(results: list[Tensor], places: list[int], means: list[Tensor]) -> list[Tensor]:
    by_place = dict(zip(places, means, strict=True))
    return [by_place.get(index, result) for index, result in enumerate(results)]


class _Running(threading.local):
    binding: Binding | None = None


_running = _Running()


def current() -> Binding:
    """Where nothing has wrapped the graph, it averages nothing."""
    return _running.binding or Binding(_Choice({}), {})


def plan(segment: Segment) -> Segment | None:
    return current().choice.plan(segment)


class Averaging:
    """Wraps a compiled backward graph. `forms` has a digest of each checked group's buckets."""

    def __init__(
        self, call: Call, unrecorded: Call, slots: Sequence[Slot], forms: dict[str, int]
    ) -> None:
        """A CUDA graph can replay only the usual case, so any other goes to `unrecorded`."""
        self._call, self._unrecorded, self._slots, self._forms = call, unrecorded, slots, forms
        self._groups = list(dict.fromkeys(slot.group for slot in slots))
        self._choices: dict[tuple[object, ...], _Choice] = {}

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        binding, outer = self._bind(), _running.binding
        usual = len(binding.choice.labels) == len(self._slots) and not binding.to_prepare
        _running.binding = binding
        try:
            results = list((self._call if usual else self._unrecorded)(arguments))
        finally:
            _running.binding = outer
        for slot, result, _, order in self._slots:
            if slot in binding.kept:
                results[result] = binding.kept[slot].permute(inverse(order))
            if slot in binding.pieces:
                tracked, piece = binding.pieces[slot]
                piece.tensor = results[result]
                tracked.hand_over(piece)
        return results

    def _bind(self) -> Binding:
        leaves, pieces, live = compat.leaves_of_running_node(), {}, {}
        replica, backward, syncing = None, 0, False
        for slot, _, group, _ in self._slots:
            tracked = by_parameter.get(id(leaves.get(slot)))
            if tracked is None or tracked.wrapper():
                continue
            if tracked.replica is not replica:
                replica = tracked.replica
                backward, syncing = replica.enter(), replica.syncing
            cause = tracked.why_not_in_graph(backward) if replica.group_name == group else UNHOOKED
            pieces[slot] = (tracked, Piece(backward, False, cause or REFUSED))
            if syncing and not cause:
                live[slot] = tracked
        choice = self._choose(live)
        for slot in choice.labels:
            pieces[slot][1].averaged = True
        for lane, form in choice.digests.items():
            lane.ledger.forms.gradients.append((lane.ledger.next_position(), form))
        return Binding(choice, pieces)

    def _choose(self, live: dict[int, Tracked]) -> _Choice:
        lanes = [runtime.lane_for(group, "") for group in self._groups] if live else []
        key = (*lanes, *live, *(tracked.name for tracked in live.values()))
        known = self._choices.get(key)
        if known and known.holds(live):
            return known
        choice = self._negotiate(lanes, live)
        if known and known.labels == choice.labels:  # Its plans have been checked already.
            known.refused_in, choice = choice.refused_in, known
        if len(self._choices) >= _MOST_CHOICES:
            self._choices.clear()
        self._choices[key] = choice
        return choice

    def _negotiate(self, lanes: list[Lane], live: dict[int, Tracked]) -> _Choice:
        """Each group must accept. If one does not, its gradients wait for the pass's end."""
        choice, proposals = _Choice({}), []
        for lane, group in zip(lanes, self._groups, strict=False):
            labels = {s: t.label for s, t in live.items() if t.replica.group_name == group}
            if group not in self._forms:
                choice.labels |= labels
            elif labels:
                mine = digest(
                    self._forms[group], *(labels.get(slot.argument) for slot in self._slots)
                )
                proposals.append((lane, lane.propose(GRADIENTS, mine), mine, labels))
        for lane, proposal, mine, labels in proposals:
            if lane.answer_to(proposal):
                choice.labels |= labels
                choice.digests[lane] = mine
                for slot in labels:
                    choice.forms[slot] = live[slot].form = mine
            else:
                choice.refused_in = _era(live)
        return choice
