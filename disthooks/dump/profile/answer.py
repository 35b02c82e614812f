"""What `disthooks report` says of a profile: where the time went, and what to try."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from disthooks.dump import cutting
from disthooks.dump.layout import size_text, table
from disthooks.dump.profile.codec_errors import ERROR_HEADINGS, codec_errors
from disthooks.dump.profile.costs import Cost, by_place, costs_of, early_ranks, late_ranks, total
from disthooks.dump.profile.findings import findings_of
from disthooks.dump.profile.reader import Place, Profile
from disthooks.dump.shared import name_ranks

HEADINGS = ("blocked", "late peer", "wire", "codec", "calls", "left host", "collective", "where")
_SHOWN = 5
_WORTH_ADVICE = 0.03  # of a step
_LARGE = 64 << 10  # bytes; a smaller message's time is its latency
_FLOATS = ("float32", "bfloat16", "float16")


def time_text(microseconds: float) -> str:
    if microseconds >= 1e7:
        return f"{microseconds / 1e6:,.0f} s"
    return f"{microseconds / 1e3:,.{0 if microseconds >= 1e4 else 2}f} ms"


class Answer:
    def __init__(self, profile: Profile) -> None:
        self.profile, self.costs = profile, costs_of(profile)
        self.findings = findings_of(profile)
        self.places, self.late = by_place(self.costs), late_ranks(self.costs)
        self.unseen = sorted({each for rank in self.costs.values() for each in rank.unseen})
        # A rank that is a little late must not hide one that waits far longer for all the others.
        early = {} if self.unseen else early_ranks(self.costs)
        delay = max(self.late.values(), default=0)
        self.early = {rank: wait for rank, wait in early.items() if wait > delay}
        ranks = self.costs.values()
        self.step_time = statistics.fmean([rank.step_time for rank in ranks] or [0])
        self.mean = total((cost for rank in ranks for cost in rank.places.values()), len(ranks))
        self._sites = {
            Place.of(site): site for record in profile.ranks.values() for site in record["sites"]
        }

    def text(self) -> str:
        parts = [*(text for _, text in self.findings), "\n".join(self.opening())]
        if rows := self.rows():
            of = f" {_SHOWN} of {len(rows)}" if rows[_SHOWN:] else ""
            parts.append(f"The costliest{of} collectives, for a rank's step:")
            parts[-1] += f"\n{table([HEADINGS, *rows[:_SHOWN]])}"
        if advice := list(self.advice()):
            parts.append("\n".join(["To try:", *(f"  - {each}" for each in advice)]))
        if errors := codec_errors(self.profile):
            parts.append(
                "The codec's largest errors. compress:exclude=PATTERN keeps a gradient exact:"
            )
            parts[-1] += f"\n{table([ERROR_HEADINGS, *errors[:_SHOWN]])}"
        return "\n\n".join([*parts, "\n".join(self.notes())])

    def opening(self) -> list[str]:
        if not self.costs:
            return ["No step was steady: each compiled, or ran a new collective. Run more steps."]
        mean, lines = self.mean, []
        lines.append(
            f"Communication blocked {mean.blocked / self.step_time:.0%} of the time: "
            f"{time_text(mean.blocked)} in a step of {time_text(self.step_time)}."
        )
        lines.append(
            f"Of that, late peers took {time_text(mean.late)}, the wire {time_text(mean.wire)} "
            f"and the codec {time_text(mean.codec)}."
        )
        lines += self._who_waits()
        if unseen := self.unseen:
            more = f", and {len(unseen) - _SHOWN} more" * (len(unseen) > _SHOWN)
            lines.append(f"Not seen, and so counted as work: {'; '.join(unseen[:_SHOWN])}{more}.")
        if len(self.profile.ranks) < self.profile.world_size:
            lines.append("Some ranks have no profile, and a wait for them counts as the wire's.")
        first = next(iter(self.costs.values()))
        if (share := sum(first.pauses) / (first.steps * first.step_time)) > 0.1:
            lines.append(
                f"Pauses, as for a checkpoint, took {share:.0%} of the time. They came in "
                f"{len(first.pauses)} of the {first.steps:,} steps, and are in these means."
            )
        return lines

    def _who_waits(self) -> list[str]:
        lines = []
        if self.early:
            who, delay = name_ranks(self.early), time_text(max(self.early.values()))
            lines.append(f"All the others keep {who} waiting, by {delay} a step.")
        if self.late:
            keeps = "keep" if len(self.late) > 1 else "keeps"
            who, delay = name_ranks(self.late).capitalize(), time_text(max(self.late.values()))
            lines.append(f"{who} {keeps} the others waiting, by {delay} a step.")
        if lines:
            return lines
        if self.unseen:
            return ["The profile cannot tell whether a rank keeps the others waiting."]
        if len(self.profile.ranks) < self.profile.world_size:
            return []
        return [f"No rank keeps the others waiting{' in steady steps' * bool(self.findings)}."]

    def rows(self) -> list[tuple[str, ...]]:
        return [
            (
                *map(time_text, (cost.blocked, cost.late, cost.wire, cost.codec)),
                f"{cost.calls:.3g}",
                "?" if self._sites[place]["transport"] == "PyTorch" else size_text(cost.sent),
                place.what,
                place.where,
            )
            for place, cost in self.places.items()
        ]

    def advice(self) -> Iterator[str]:
        """Each cause that takes a share of the step, the largest first."""
        causes: dict[str, dict[Place, float]] = defaultdict(dict)
        # A job that encodes some gradients has chosen to keep the others exact.
        chosen = {place.kind for place in self.places if place.codec and place.names}
        for place, cost in self.places.items():
            site, keeps_exact = self._sites[place], bool(place.names) and place.kind in chosen
            for remedy, time in _remedies(place, cost, site, self._hosts_of(place), keeps_exact):
                causes[remedy][place] = time
        found = []
        for remedy, times in causes.items():
            worst, others = max(times, key=times.__getitem__), len(times) - 1
            what = f"{worst.kind} ({worst.where})" + f" and {others} more" * bool(others)
            time = self._for_a_rank(times)
            sent = size_text(self._for_a_rank({place: self.places[place].sent for place in times}))
            found.append((time, remedy.format(what=what, time=time_text(time), sent=sent)))
        if self.late:
            found.append((max(self.late.values()), _LATE.format(who=name_ranks(self.late))))
        if self.early:
            found.append((max(self.early.values()), _EARLY.format(who=name_ranks(self.early))))
        is_much = self.mean.late > max(5 * _WORTH_ADVICE * self.step_time, 1000)
        if is_much and not (self.late or self.early):
            found.append((self.mean.late, _IN_TURN))
        for time, text in sorted(found, reverse=True)[:4]:
            if time > _WORTH_ADVICE * self.step_time:
                yield text

    def _for_a_rank(self, amounts: Mapping[Place, float]) -> float:
        """The mean of the ranks that run any of the places. Groups side by side do not add up."""
        each = ([amounts[p] for p in own.places if p in amounts] for own in self.costs.values())
        return statistics.fmean(sum(own) for own in each if own)

    def _hosts_of(self, place: Place) -> int:
        """Of one of the groups that run it."""
        members = self._sites[place]["group"].partition("/")[0]
        ranks = (rank for rank, own in self.costs.items() if members in own.blocked_on)
        return len({self.profile.ranks[rank]["host"] for rank in ranks})

    def notes(self) -> list[str]:
        records = self.profile.ranks
        steps = max((rank.steps for rank in self.costs.values()), default=0)
        compiling = max(record["warm_up"]["compile_us"] for record in records.values())
        notes = [f"The figures are from {steps:,} steady steps, without those that warmed up."]
        if compiling:
            notes[0] += f" Compile time was {compiling / 1e6:,.1f} s."
        if running := [rank for rank, record in records.items() if not record["finished"]]:
            notes.append(
                f"Note: {name_ranks(running)} had not ended: still running, forked or killed"
            )
        return notes + [f"Note: {note}" for note in self.profile.notes]


_LATE = (
    "Look on {who} for slow data loading, a larger batch, logging or checkpoints, or a busy or "
    "throttled processor."
)
_EARLY = "The work is uneven: look for a smaller batch or faster data loading on {who}."
_IN_TURN = (
    "Ranks are late in turn. Look for uneven batches, jitter in data loading, or shared processors."
)
_SLOW_LINK = "The link between hosts blocks {what}: {time} a step, as each rank sends {sent}."
_LESS_OFTEN = " Do more work for each exchange, with larger batches or accumulation."
_BUFFERS = "DDP sends its buffers for {time} a step. If they never change, turn that off."
_OWN = "The script waits {time} a step in its own {what}. Call it less often, or with async_op."
_EXPOSED = "Nothing overlaps {what}, which costs {time} a step."


def _remedies(
    place: Place, cost: Cost, site: Mapping[str, Any], hosts: int, keeps_exact: bool
) -> Iterator[tuple[str, float]]:
    """Only what the job has not done yet, and what would apply to this collective."""
    passes = [each.partition(":")[0] for each in (site["pipeline"] or "").split(",")]
    large, shared = cost.nbytes >= _LARGE * cost.calls, site["transport"] == "shared memory"
    if (site["library"], place.kind) == ("DDP", "broadcast"):
        yield _BUFFERS, cost.wire
        return
    if place.kind in ("send", "recv"):
        return
    if site["transport"] == "PyTorch" and not site["library"]:
        carried = hosts == 1 and site["group"].endswith("/cpu") and not site["route"]
        yield _OWN + " Under disthooks run, it takes shared memory." * carried, cost.wire
        return
    if site["route"] == "backend" and site["group"].endswith("/cpu") and hosts == 1:
        yield "Add same_host to the pipeline, so that {what} can use shared memory.", cost.wire
    if cost.sent and large:
        encodable = place.dtype in _FLOATS and place.op in ("", "sum", "avg")
        encodable &= not (place.codec or keeps_exact or place.kind == "broadcast")
        yield _SLOW_LINK + (_how_to_encode(place, site) if encodable else _LESS_OFTEN), cost.wire
    if not shared and cost.overlapped < cost.wire / 10:
        remedy = " Give the step independent work to do meanwhile, as by cutting it in pieces."
        if site["pipeline"] is not None and not {"default", "overlap"} & {*passes}:
            remedy = " Add overlap to the pipeline."
        elif site["pipeline"] is not None and (advice := _how_to_cut(place, cost, passes)):
            remedy = advice
        elif site["library"]:  # It chooses when to wait.
            remedy = ""
        yield _EXPOSED + remedy, cost.wire
    if shared and place.codec:
        yield (
            "The codec takes {time} a step for {what}, within one host, where it saves nothing. "
            "Use codec=auto, or none.",
            cost.codec,
        )
    if not large and cost.calls >= 1:
        yield "Small collectives take {time} a step: {what}. Send fewer, larger ones.", cost.wire


def _how_to_cut(place: Place, cost: Cost, passes: Sequence[str]) -> str:
    """For a graph's collective."""
    return cutting.advice(place.kind, place.op, place.names, cost.nbytes / cost.calls, passes)


def _how_to_encode(place: Place, site: Mapping[str, Any]) -> str:
    if site["pipeline"] is None and not place.names:
        if site["library"] in ("DDP", "FSDP2") and site["transport"] == "PyTorch":
            return " If it can bear the rounding, attach the model with compress:codec=int8."
        if site["library"] or not place.op:  # No codec touches a tensor that we cannot name.
            return _LESS_OFTEN
        return " If it can bear the rounding, use comms.all_reduce with codec='int8'."
    if place.kind == "all_gather":
        return " compress:codec=int8:phase=forward sends fewer bytes, but rounds what is gathered."
    return " If it can bear the rounding, have compress:codec=int8 apply to it."
