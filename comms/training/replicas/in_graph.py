"""Decides, each time a backward graph runs, which of its gradients it averages.

The graph knows a gradient only as a slot: the place of its parameter among the forward graph's
arguments. Autograd says which parameter that is in this run, so one graph serves many blocks, a
plain model, `no_sync` and `autograd.grad`. A gradient that is not averaged passes through as it is.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from comms.agreement.plan import digest
from comms.agreement.proposal import GRADIENTS
from comms.compat import autograd
from comms.dispatch.communicator import Communicator, communicator_for
from comms.dispatch.conditional import GraphCall, Selection, this_thread
from comms.text import warn_once
from comms.training.replicas.gradient import (
    REFUSED,
    UNHOOKED,
    WARMING_UP,
    GradientState,
    by_parameter,
    inverse,
)
from comms.training.replicas.stateful import GraphStates

CompiledGraph = Callable[[list[Any]], Sequence[Any]]
_MOST_SELECTIONS = 4096
_PASS_SKIPPED = (
    "one of your passes changes what happens to gradients, but some are now averaged outside the "
    "graph, so that change does not apply to them. That is because"
)


class Slot(NamedTuple):
    argument: int
    result: int  # its place among the backward graph's results
    group: str
    order: list[int]  # its parameter's `memory_order`


class Scatters(NamedTuple):
    """What one run of a graph does with the gradients of sharded weights, by slot."""

    labels: dict[int, str]  # the names of those that it sends
    prepare: dict[int, Callable[[Tensor], Tensor]]  # adds what earlier runs have withheld
    withhold: dict[int, Callable[[Tensor], None]]


class Averaging:
    """Wraps a compiled backward graph. `forms` has a digest of each checked group's buckets."""

    def __init__(
        self,
        call: CompiledGraph,
        unrecorded: CompiledGraph,
        slots: Sequence[Slot],
        forms: dict[str, int],
        carried: GraphStates,
        scatters: Callable[[], Scatters],
    ) -> None:
        """A CUDA graph replays only a run that averages all slots as they are.

        Any other run calls `unrecorded`.
        """
        self._call, self._unrecorded, self._slots, self._forms = call, unrecorded, slots, forms
        self._carried, self._scatters = carried, scatters
        self._groups = list(dict.fromkeys(slot.group for slot in slots))
        self._selections: dict[tuple[object, ...], Selection] = {}

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        states, causes = self._find_gradients()
        due = {slot: states[slot] for slot in states if slot not in causes}
        self._carried.claim(due)
        causes |= dict.fromkeys(self._carried.warming_up(due), WARMING_UP)
        selection = self._select({slot: due[slot] for slot in due if slot not in causes})
        prepare = {s: states[s].prepare for s in selection.labels if states[s].needs_preparing()}
        scatters, outer = self._scatters(), this_thread.call
        call = GraphCall(selection.plus(scatters.labels), prepare | scatters.prepare)
        call.withhold = scatters.withhold
        call.states = self._carried.readers({slot: due[slot] for slot in selection.labels})
        usual = len(selection.labels) == len(self._slots) and not (call.prepare or call.withhold)
        this_thread.call = call
        try:
            results = list((self._call if usual else self._unrecorded)(arguments))
        finally:
            this_thread.call = outer
        self._carried.keep(due, call.next_states)
        backward = autograd.backward_id()
        for slot, result, _, order in self._slots:
            if slot in call.kept:
                results[result] = call.kept[slot].permute(inverse(order))
            if state := states.get(slot):
                cause = "" if slot in selection.labels else causes.get(slot, REFUSED)
                if slot in call.kept and state.replica.syncing and cause != WARMING_UP:
                    warn_once(f"{_PASS_SKIPPED} {cause}")
                results[result] = state.after_graph(results[result], backward, cause)
        return results

    def _find_gradients(self) -> tuple[dict[int, GradientState], dict[int, str]]:
        """By slot: the gradients of this run, and the causes of those that cannot be averaged."""
        leaves, states, causes = autograd.leaves_of_running_node(), {}, {}
        replica, backward, syncing = None, 0, False
        for slot, _, group, _ in self._slots:
            node = leaves.get(slot)
            state = node and by_parameter.get(id(node.variable))
            if state is None or state.ddp():
                continue
            if state.replica is not replica:
                replica = state.replica
                backward, syncing = replica.backward_pass().number, replica.syncing
                replica.checked = bool(self._forms)
            states[slot] = state
            cause = state.before_graph(backward, node) if replica.group_name == group else UNHOOKED
            if cause or not syncing:
                causes[slot] = cause or UNHOOKED
        return states, causes

    def _select(self, live: dict[int, GradientState]) -> Selection:
        """Asks the groups unless they last agreed to these buckets, or have ever refused them."""
        communicators = {group: communicator_for(group) for group in self._groups} if live else {}
        key = (*communicators.values(), *live, *(state.title for state in live.values()))
        selection = self._selections.get(key)
        if selection is None or any(live[s].form != form for s, form in selection.forms.items()):
            agreed = self._negotiate(communicators, live)
            # The earlier selection has plans that need no new vote.
            if selection is None or selection.labels != agreed.labels:
                if len(self._selections) >= _MOST_SELECTIONS:
                    self._selections.clear()
                selection = self._selections[key] = agreed
        forms = {live[slot].replica.group_name: form for slot, form in selection.forms.items()}
        for group, form in forms.items():
            ledger = communicators[group].ledger
            ledger.forms.gradients.append((ledger.next_position(), form))
        return selection

    def _negotiate(
        self, communicators: dict[str, Communicator], live: dict[int, GradientState]
    ) -> Selection:
        """Selects the gradients of the groups that accept this graph's buckets."""
        selection, asked = Selection(), []
        for group, communicator in communicators.items():
            labels = {s: each.label for s, each in live.items() if each.replica.group_name == group}
            if group not in self._forms:
                selection.labels |= labels
            elif labels:
                form = digest(self._forms[group], *(labels.get(s.argument) for s in self._slots))
                asked.append((communicator, communicator.propose(GRADIENTS, form), form, labels))
        for communicator, proposal, form, labels in asked:
            if communicator.answer_to(proposal):
                selection.labels |= labels
                for slot in labels:
                    selection.forms[slot] = live[slot].form = form
        return selection
