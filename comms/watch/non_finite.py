"""Names the rank and the parameter of a job's first NaN or infinity, ahead of the averaging.

Each rank puts its first bad sum on each group into its status. The first rank to have one reads all
statuses, and leaves out the ranks whose bad values came from another's.
"""

import math
from collections.abc import Mapping
from time import monotonic
from typing import Any, NamedTuple

from comms.agreement.ledger import members_of
from comms.agreement.wait_text import some_ranks
from comms.job.job import Job
from comms.polling import wait_briefly
from comms.text import log
from comms.watch import profile
from comms.watch.logged_steps import name_step
from comms.watch.norms import GradientSites, Norms, optimizer_step
from comms.watch.steps import Steps

_NOTE = "non-finite"
_PATIENCE, _LAST_PATIENCE = 10.0, 2.0  # seconds for the others to finish the step; the same at exit
_MOST_SKIPPED = 40  # steps in a row. A loss scale has then been halved to nothing.
_MOST_PENDING = 4096


class Bad(NamedTuple):
    """A sum to which a rank has given a NaN or an infinity."""

    step: int
    logged_step: int
    counts: dict[str, int]
    group: str
    value: str  # "NaN" or "infinity"
    what: str
    others: int  # further bad tensors in it
    is_named: bool

    @property
    def number(self) -> int:
        return self.counts[self.group]


class NonFinite:
    """`add` is for the model's thread, and the rest for one other thread at a time."""

    def __init__(self, job: Job, sites: GradientSites) -> None:
        self._job, self._sites = job, sites
        self._pending: list[Norms] = []  # It is not yet known if these bad sums are gradients.
        self._found: dict[tuple[str, bool], Norms] = {}  # by group, and whether it has names
        self._skipped: list[Norms] = []  # the first of the steps skipped in a row
        self._last_skipped = -1
        self._overflows: dict[object, Norms] = {}  # in float16: the first in a row at each site
        self._counts: dict[str, int] = {}  # of the sums that have been read
        self._claimed: float | None = None  # when this rank became the one to report
        self._notes: dict[int, Any] = {}  # of all ranks, as last read
        self._is_over = False

    def add(self, norms: Norms) -> None:
        key = (norms.site, norms.numel)
        if all(map(math.isfinite, norms.values)):
            self._overflows.pop(key, None)
        elif not self._is_over and len(self._pending) < _MOST_PENDING:
            if norms.scaler_steps is not None:
                self._add_skipped(norms, norms.scaler_steps)
            elif not norms.is_half:
                self._pending.append(norms)
            else:  # Other libraries' scalers go unseen, but let no optimizer step on an overflow.
                first = self._overflows.setdefault(key, norms)
                if optimizer_step(first.step) < optimizer_step(norms.step):
                    self._pending.append(first)
        self._counts = norms.counts

    def _add_skipped(self, bad: Norms, step: int) -> None:
        """A `GradScaler` skips a step that overflows and lowers its scale, until one is finite."""
        if bad.site not in self._sites:
            return
        if step > self._last_skipped + 1:
            self._skipped = []
        self._last_skipped = step
        first = (self._skipped[0].scaler_steps or 0) if self._skipped else step
        if step == first:
            self._skipped.append(bad)
        elif step >= first + _MOST_SKIPPED:
            self._pending += self._skipped

    def publish(self, step: int) -> None:
        """All sums before `step` have been read. A bad metric counts only with a bad gradient."""
        pending = self._pending[:]
        sure = (
            bad for bad in pending if bad.names or (bad.step < step and bad.site in self._sites)
        )
        bad_steps, has_names = {bad.step for bad in sure}, any(bad.names for bad in pending)
        for bad in pending:
            if bad.step in bad_steps and (has_names or bad.site in self._sites):
                self._found.setdefault((bad.group, bool(bad.names)), bad)
        self._pending[: len(pending)] = [bad for bad in pending if bad.step >= step]
        found = sorted(map(_bad_in, self._found.values()), key=_moment)
        self._job.reporter.notes[_NOTE] = {"step": step, "counts": self._counts, "bad": found}

    def report_if_complete(self) -> None:
        if self._is_reporter():
            assert self._job.monitor and self._claimed is not None
            if self._all_are_past() or monotonic() - self._claimed > _PATIENCE:
                self._job.monitor.announcer.say(self._conclude())

    def await_the_others(self) -> None:
        if self._is_reporter():
            wait_briefly(self._all_are_past, _LAST_PATIENCE)

    def report_now(self) -> None:
        if self._found and not self._is_over:
            log.warning("disthooks: %s", self._conclude())

    def _is_reporter(self) -> bool:
        assert self._job.monitor
        if self._found and self._claimed is None and not self._is_over:
            self._is_over = self._job.monitor.store.add(_NOTE, 1) > 1
            self._claimed = monotonic()
        return self._claimed is not None and not self._is_over

    def _all_are_past(self) -> bool:
        """Whether all ranks have finished the first bad step."""
        assert self._job.monitor
        statuses = self._job.monitor.store.statuses(range(self._job.size)).items()
        self._notes = {r: s["notes"][_NOTE] for r, s in statuses if _NOTE in s.get("notes", ())}
        notes = self._all_notes()
        firsts = [own[0] for own in _bad_by_rank(notes).values()]
        members = {rank for group in {each.group for each in firsts} for rank in members_of(group)}
        step = min(each.step for each in firsts)
        return members <= notes.keys() and all(note["step"] > step for note in notes.values())

    def _all_notes(self) -> dict[int, Any]:
        return {**self._notes, self._job.rank: self._job.reporter.notes[_NOTE]}

    def _conclude(self) -> str:
        self._is_over = True
        text = explain(self._all_notes(), self._job.attachment(Steps).has_optimizer)
        profile.keep_finding(self._job, _NOTE, _NOTE, text)
        return text


def _bad_in(norms: Norms) -> Bad:
    first, *others = (at for at, value in enumerate(norms.values) if not math.isfinite(value))
    value = "NaN" if math.isnan(norms.values[first]) else "infinity"
    when = norms.step, norms.logged_step, norms.counts
    return Bad(*when, norms.group, value, norms.what(first), len(others), bool(norms.names))


def _moment(bad: Bad) -> tuple[int, int]:
    return bad.step, sum(bad.counts.values())


def _bad_by_rank(notes: Mapping[int, Any]) -> dict[int, list[Bad]]:
    return {
        rank: [Bad(*each) for each in note["bad"]] for rank, note in notes.items() if note["bad"]
    }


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
    when = name_step(first.logged_step, bad.number, has_optimizer)
    more = f" and {bad.others} more" * bool(bad.others)
    text = f"the first {bad.value} came in {when}, in {bad.what}{more}, before averaging, {who}"
    return text if bad is first else f"{text}. Earlier in that step, it was in {first.what}"
