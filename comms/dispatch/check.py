"""What `comms::check` does: announces the collectives that are about to run."""

import itertools
from collections.abc import Sequence

from comms import compat
from comms.agreement.plan import ABANDONED, GAPS, Entry, Plan
from comms.codecs import widths_to_agree_on
from comms.dispatch import conditional
from comms.dispatch.communicator import Communicator, communicator_for
from comms.job import state
from comms.job.job import Table
from comms.text import log

_groups = compat.groups


class _Plans(Table[str, list[tuple[Plan, Communicator]]]):
    """By their text: the part of each plan that is on each group."""


def check(text: str, sizes: Sequence[int]) -> None:
    job = state.latest
    known = job and job.attachment(_Plans).items.get(text)
    if not known or known[0][1].group() not in _groups():
        whole = Plan.from_text(text)
        known = [(each, communicator_for(each.group)) for each in whole.by_group()]
        state.current().attachment(_Plans).items[text] = known
        if whole.summary:
            log.info("first run of a graph: %s", whole.summary, extra={"plan": whole.summary})
    for plan, communicator in known:
        # In a replayed CUDA graph, no collective is there to raise it.
        if communicator.job.verdict:
            communicator.job.raise_verdict(communicator.ledger)
        if actual := conditional.current().selection.narrow(plan) if plan.has_slots else plan:
            communicator.recorder.steps.communicates(actual)
            symbolic = actual.entries[0].numel is None
            announce(actual, communicator, _with_widths(actual, sizes) if symbolic else ())


def _with_widths(plan: Plan, sizes: Sequence[int]) -> Sequence[int]:
    """Replaces the shapes in a graph's run-time sizes with the row lengths that ranks compare.

    `sizes` starts with the element count. An all-to-all's splits follow, and stay as they are.
    Under int8 and int4, each input's number of dimensions and its shape follow instead.
    """
    entry = plan.entries[0]
    if len(sizes) == 1 or entry.kind == "all_to_all":
        return sizes
    rest, ranks = iter(sizes[1:]), compat.group_named(plan.group).size()
    shapes = [tuple(itertools.islice(rest, dimensions)) for dimensions in rest]
    return (sizes[0], *widths_to_agree_on(entry.kind, entry.codec, ranks, shapes))


def announce(plan: Plan, communicator: Communicator, sizes: Sequence[int]) -> None:
    ledger = communicator.ledger
    # Tested here first, since a call would cost a small all-reduce too much.
    left = ledger.interrupted or ledger.cursor != ledger.head[0]
    if left and _resumes(plan, communicator, sizes):
        return
    if ledger.announce(plan, sizes) and communicator.job.monitor:
        communicator.job.monitor.nudge()
    if plan.entries[0].kind in GAPS:  # No op follows that could wait for the vote.
        ledger.cursor += 1
        if ledger.cursor <= ledger.gate:
            communicator.await_vote(ledger.cursor - 1)


def _resumes(plan: Plan, communicator: Communicator, sizes: Sequence[int]) -> bool:
    """Whether this plan retries one that an exception stopped before any of it started.

    Otherwise nothing more runs on the group until all its ranks say that they skipped the same.
    """
    ledger = communicator.ledger
    ledger.replayed |= compat.may_replay_cuda_graphs()
    if not ledger.was_left():
        return False
    last = ledger.unstarted()
    if last and last[0].entries == plan.entries and [*last[1]] == [*sizes]:
        return True
    gap = Entry(ABANDONED, plan.group, numel=ledger.cursor)
    ledger.interrupted, ledger.cursor = False, ledger.head[0]
    announce(Plan([gap], plan.group), communicator, ())
    return False
