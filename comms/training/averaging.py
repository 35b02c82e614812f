"""Decides, each time a backward graph runs, which of its gradients it averages.

The graph knows a gradient only as a slot: the place of its parameter among the forward graph's
arguments. Autograd says which parameter that is in this run, so one graph serves many blocks, a
plain model, `no_sync` and `autograd.grad`. A gradient that is not averaged passes through as it is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from comms.agreement.plan import digest
from comms.agreement.proposal import GRADIENTS
from comms.compat import autograd
from comms.dispatch.communicator import Communicator, communicator_for
from comms.dispatch.conditional import GraphCall, Selection, running
from comms.text import warn_once
from comms.training.parameter import REFUSED, UNHOOKED, Piece, Tracked, inverse
from comms.training.replica import by_parameter

Call = Callable[[list[Any]], Sequence[Any]]
_MOST_CHOICES = 4096
_PASS_SKIPPED = (
    "one of your passes changes what happens to gradients, but some are now averaged outside the "
    "graph, so that change does not apply to them. That is because"
)


class Slot(NamedTuple):
    argument: int
    result: int  # its place among the backward graph's results
    group: str
    order: list[int]  # its parameter's `memory_order`


class _Choice(Selection):
    """One set of parameters to average, and what the ranks have said to it."""

    def __init__(self) -> None:
        super().__init__()
        self.digests: dict[Communicator, int] = {}  # of the groups that accepted it
        self.forms: dict[int, int] = {}  # the same by slot
        self.refused_in: object = None  # the replica's `era`, if a group refused it

    def holds(self, live: dict[int, Tracked]) -> bool:
        """Whether it may run without asking the other ranks again."""
        if self.refused_in and self.refused_in != _era(live):
            return False
        return all(live[slot].form == form for slot, form in self.forms.items())


def _era(live: dict[int, Tracked]) -> object:
    return next(iter(live.values())).replica.era


class Averaging:
    """Wraps a compiled backward graph. `forms` has a digest of each checked group's buckets."""

    def __init__(
        self, call: Call, unrecorded: Call, slots: Sequence[Slot], forms: dict[str, int]
    ) -> None:
        """A CUDA graph can replay only the usual case, so any other goes to `unrecorded`."""
        self._call, self._unrecorded, self._slots, self._forms = call, unrecorded, slots, forms
        self._checked = bool(forms)
        self._groups = list(dict.fromkeys(slot.group for slot in slots))
        self._choices: dict[tuple[object, ...], _Choice] = {}

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        choice, pieces = self._find_parameters()
        prepare: dict[int, Callable[[Tensor], Tensor]] = {}
        for slot in choice.labels:
            tracked, piece = pieces[slot]
            if tracked.needs_preparing():
                prepare[slot] = functools.partial(tracked.prepare, piece=piece)
        call, outer = GraphCall(choice, prepare), running.call
        usual = len(choice.labels) == len(self._slots) and not prepare
        running.call = call
        try:
            results = list((self._call if usual else self._unrecorded)(arguments))
        finally:
            running.call = outer
        for slot, result, _, order in self._slots:
            if slot in call.kept:
                results[result] = call.kept[slot].permute(inverse(order))
            if slot in pieces:
                tracked, piece = pieces[slot]
                if slot in call.kept and tracked.replica.syncing:
                    warn_once(f"{_PASS_SKIPPED} {piece.cause}")
                piece.tensor = results[result]
                tracked.hand_over(piece)
                results[result] = piece.tensor
        return results

    def _find_parameters(self) -> tuple[_Choice, dict[int, tuple[Tracked, Piece]]]:
        leaves, pieces, live = autograd.leaves_of_running_node(), {}, {}
        replica, backward, syncing = None, 0, False
        for slot, _, group, _ in self._slots:
            node = leaves.get(slot)
            tracked = node and by_parameter.get(id(node.variable))
            if tracked is None or tracked.wrapper():
                continue
            if tracked.replica is not replica:
                replica = tracked.replica
                backward, syncing = replica.enter(), replica.syncing
                replica.checked = self._checked
            ours = replica.group_name == group
            cause = tracked.why_not_in_graph(backward, node) if ours else UNHOOKED
            pieces[slot] = (tracked, Piece(backward, False, cause or REFUSED))
            if syncing and not cause:
                live[slot] = tracked
        choice = self._choose(live)
        for slot in choice.labels:
            pieces[slot][1].averaged = True
        for communicator, form in choice.digests.items():
            communicator.ledger.forms.gradients.append((communicator.ledger.next_position(), form))
        return choice, pieces

    def _choose(self, live: dict[int, Tracked]) -> _Choice:
        communicators = list(map(communicator_for, self._groups)) if live else []
        key = (*communicators, *live, *(tracked.title for tracked in live.values()))
        known = self._choices.get(key)
        if known and known.holds(live):
            return known
        choice = self._negotiate(communicators, live)
        if known and known.labels == choice.labels:  # Its plans have been checked already.
            known.refused_in, choice = choice.refused_in, known
        if len(self._choices) >= _MOST_CHOICES:
            self._choices.clear()
        self._choices[key] = choice
        return choice

    def _negotiate(self, communicators: list[Communicator], live: dict[int, Tracked]) -> _Choice:
        """Each group must accept. If one does not, its gradients wait for the pass's end."""
        choice, proposals = _Choice(), []
        for communicator, group in zip(communicators, self._groups, strict=False):
            labels = {s: t.label for s, t in live.items() if t.replica.group_name == group}
            if group not in self._forms:
                choice.labels |= labels
            elif labels:
                mine = digest(
                    self._forms[group], *(labels.get(slot.argument) for slot in self._slots)
                )
                proposals.append(
                    (communicator, communicator.propose(GRADIENTS, mine), mine, labels)
                )
        for communicator, proposal, mine, labels in proposals:
            if communicator.answer_to(proposal):
                choice.labels |= labels
                choice.digests[communicator] = mine
                for slot in labels:
                    choice.forms[slot] = live[slot].form = mine
            else:
                choice.refused_in = _era(live)
        return choice
