"""Names the rank and the parameter of a job's first NaN or infinity, ahead of the averaging.

Each rank puts its first bad sum on each group into its status. The first rank to have one reads all
statuses, and leaves out the ranks whose bad values came from another's.
"""

import contextlib
import math
from collections.abc import Mapping
from time import monotonic
from typing import Any, NamedTuple

import torch.distributed as dist

from comms.agreement.ledger import members_of
from comms.agreement.status import Status
from comms.agreement.wait_text import some_ranks
from comms.compat import autograd
from comms.job.job import Attachment, Job
from comms.polling import wait_briefly
from comms.text import log
from comms.watch import profile
from comms.watch.norms import Norms, optimizer_step
from comms.watch.steps import Steps

_NOTE = "non-finite"
_PATIENCE, _LAST_PATIENCE = 10.0, 2.0  # seconds for the others to finish the step; the same at exit
_MOST_OVERFLOWS = 64  # in a row. A loss scale has then been halved to nothing.


class Bad(NamedTuple):
    """A sum to which a rank has given a NaN or an infinity."""

    step: int
    counts: dict[str, int]
    group: str
    value: str  # "NaN" or "infinity"
    what: str
    others: int  # further bad tensors in it
    is_named: bool

    @property
    def number(self) -> int:
        return self.counts[self.group]


class NonFinite(Attachment):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._found: dict[tuple[str, bool], Bad] = {}  # by group, and whether it has names
        self._overflows: dict[object, tuple[Bad, int]] = {}  # by site: the first, and how many
        self._counts: dict[str, int] = {}  # of the sums that have been read
        self._claimed: float | None = None  # when this rank became the one to report
        self._is_over = False

    def add(self, norms: Norms) -> None:
        key = (norms.site, norms.numel)
        if math.isfinite(sum(norms.values)):
            self._overflows.pop(key, None)
        elif not self._is_over and (bad := self._unless_routine(key, norms)):
            self._found.setdefault((bad.group, bad.is_named), bad)
        self._counts = norms.counts

    def _unless_routine(self, key: object, norms: Norms) -> Bad | None:
        """Under a loss scale, a step that overflows is skipped, and the next is usually finite."""
        places = [place for place, value in enumerate(norms.values) if not math.isfinite(value)]
        if not places:  # Only their sum has overflowed.
            return None
        value = "NaN" if math.isnan(norms.values[places[0]]) else "infinity"
        what, others = norms.what(places[0]), len(places) - 1
        bad = Bad(norms.step, norms.counts, norms.group, value, what, others, bool(norms.names))
        has_scaler = autograd.has_grad_scaler()
        if not (has_scaler or norms.is_half):
            return bad
        first, count = self._overflows.get(key, (bad, 0))
        self._overflows[key] = first, count + 1
        # Other libraries' scalers go unseen, but they let no optimizer step on an overflow.
        was_applied = not has_scaler and optimizer_step(bad.step) > optimizer_step(first.step)
        return first if was_applied or count >= _MOST_OVERFLOWS else None

    def has_read_all_before(self, step: float) -> None:
        """Called at each tick."""
        self._publish(step)
        if self._found and not self._is_over and self._is_reporter():
            assert self._claimed is not None
            notes = self._all_notes()
            if _all_are_past(notes) or monotonic() - self._claimed > _PATIENCE:
                assert self.job.monitor
                self.job.monitor.announcer.say(self._conclude(notes))

    def _publish(self, step: float) -> None:
        found = sorted(self._found.copy().values(), key=_moment)
        self.job.reporter.notes[_NOTE] = {"step": step, "counts": self._counts, "bad": found}

    def _is_reporter(self) -> bool:
        assert self.job.monitor
        if self._claimed is None:
            self._is_over = self.job.monitor.store.add(_NOTE, 1) > 1
            self._claimed = None if self._is_over else monotonic()
        return not self._is_over

    def _all_notes(self) -> dict[int, Any]:
        assert self.job.monitor
        statuses: Mapping[int, Status] = self.job.monitor.store.statuses(range(self.job.size))
        notes = {rank: each.get("notes", {}).get(_NOTE) for rank, each in statuses.items()}
        notes[self.job.rank] = self.job.reporter.notes[_NOTE]
        return {rank: note for rank, note in notes.items() if note}

    def _conclude(self, notes: dict[int, Any]) -> str:
        self._is_over = True
        text = explain(notes, self.job.attachment(Steps).has_optimizer)
        profile.keep_finding(self.job, _NOTE, _NOTE, text)
        return text

    def close(self) -> None:
        """A script may stop at its first NaN, before any tick. The monitor has stopped by now."""
        self._publish(2.0**62)
        notes = {self.job.rank: self.job.reporter.notes[_NOTE]}
        with contextlib.suppress(dist.DistError):
            if (monitor := self.job.monitor) and monitor.store.has_server():
                monitor.store.publish(self.job.rank, self.job.reporter.status())
                if self._found and not self._is_over and self._is_reporter():
                    wait_briefly(lambda: _all_are_past(self._all_notes()), _LAST_PATIENCE)
                    notes = self._all_notes()
        if self._found and not self._is_over:
            log.warning("disthooks: %s", self._conclude(notes))


def _moment(bad: Bad) -> tuple[int, int]:
    return bad.step, sum(bad.counts.values())


def _bad_by_rank(notes: Mapping[int, Any]) -> dict[int, list[Bad]]:
    return {
        rank: [Bad(*each) for each in note["bad"]] for rank, note in notes.items() if note["bad"]
    }


def _all_are_past(notes: Mapping[int, Any]) -> bool:
    """Whether all ranks have finished the first bad step."""
    found = _bad_by_rank(notes)
    step = min(own[0].step for own in found.values())
    members = {
        rank for group in {own[0].group for own in found.values()} for rank in members_of(group)
    }
    return members <= notes.keys() and all(note["step"] > step for note in notes.values())


def explain(notes: Mapping[int, Any], has_optimizer: bool) -> str:
    found = _bad_by_rank(notes)
    spoiled: dict[str, int] = {}  # by group: its first sum that a rank gave a bad value
    for bad in (bad for own in found.values() for bad in own):
        spoiled[bad.group] = min(spoiled.get(bad.group, bad.number), bad.number)

    def is_own(bad: Bad) -> bool:
        """Whether it came before this rank had started any sum that another had spoiled."""
        started = {group: count - (group == bad.group) for group, count in bad.counts.items()}
        return all(started.get(group, 0) < number for group, number in spoiled.items())

    step = min(own[0].step for own in found.values())
    in_step = [rank for rank, own in sorted(found.items()) if own[0].step == step]
    origins = [rank for rank in in_step if is_own(found[rank][0])] or in_step
    own = found[origins[0]]
    first = own[0]
    bad = next((each for each in own if each.is_named and each.step == step), first)
    peers = {rank for group in {found[r][0].group for r in origins} for rank in members_of(group)}
    heard = {
        r for r in peers & notes.keys() if notes[r]["counts"].get(first.group, 0) >= first.number
    }
    heard |= {r for r in peers & notes.keys() if notes[r]["step"] > step} | {*origins}
    if unheard := peers - heard:
        who = f"on {some_ranks(origins)}. Nothing was heard from {some_ranks(unheard)}"
    elif len(origins) == 1:
        who = f"on rank {origins[0]} alone. Look at that rank's batch, and then at its hardware"
    elif len(origins) >= len(notes):
        who = "on all ranks. Look at the model, the learning rate, or data that the ranks share"
    else:
        who = f"on {some_ranks(origins)}, and on no other. Look at their batches"
    when = f"step {optimizer_step(step)}"
    if not has_optimizer:
        when += f" (sum {bad.number} of its group; no optimizer has stepped)"
    more = f" and {bad.others} more" * bool(bad.others)
    text = f"the first {bad.value} came in {when}, in {bad.what}{more}, before averaging, {who}"
    return text if bad is first else f"{text}. Earlier in that step, it was in {first.what}"
