"""What `disthooks report` says of a profile: where the time went, and what to try."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from disthooks.dump.layout import name_ranks, size_text, table
from disthooks.dump.profile.costs import Cost, by_place, costs_of, late_ranks, total
from disthooks.dump.profile.reader import Place, Profile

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
        self.places, self.late = by_place(self.costs), late_ranks(self.costs)
        ranks = self.costs.values()
        self.step_time = statistics.fmean([rank.step_time for rank in ranks] or [0])
        self.mean = total((cost for rank in ranks for cost in rank.places.values()), len(ranks))
        self._sites = {
            Place.of(site): site for record in profile.ranks.values() for site in record["sites"]
        }

    def text(self) -> str:
        parts = ["\n".join(self.opening())]
        if rows := self.rows():
            of = f" {_SHOWN} of {len(rows)}" if rows[_SHOWN:] else ""
            parts.append(f"The costliest{of} collectives, for a rank's step:")
            parts[-1] += f"\n{table([HEADINGS, *rows[:_SHOWN]])}"
        if advice := list(self.advice()):
            parts.append("\n".join(["To try:", *(f"  - {each}" for each in advice)]))
        if errors := self.errors():
            parts.append(
                "The codec's largest errors. compress:exclude=PATTERN keeps a gradient exact:"
            )
            parts[-1] += f"\n{table(errors[:_SHOWN])}"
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
        if self.late:
            keeps = "keep" if len(self.late) > 1 else "keeps"
            delay = time_text(max(self.late.values()))
            who = name_ranks(self.late).capitalize()
            lines.append(f"{who} {keeps} the others waiting, by {delay} a step.")
        else:
            lines.append("No rank keeps the others waiting.")
        return lines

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
        causes: dict[str, list[tuple[Place, float]]] = defaultdict(list)
        for place, cost in self.places.items():
            for remedy, time in _remedies(place, cost, self._sites[place], self._hosts_of(place)):
                causes[remedy].append((place, time))
        found = []
        for remedy, places in causes.items():
            time, worst = sum(time for _, time in places), max(places, key=lambda each: each[1])[0]
            others = f" and {len(places) - 1} more" * (len(places) > 1)
            sent = size_text(sum(self.places[place].sent for place, _ in places))
            what = f"{worst.kind} ({worst.where}){others}"
            found.append((time, remedy.format(what=what, time=time_text(time), sent=sent)))
        if self.late:
            found.append((max(self.late.values()), _LATE.format(who=name_ranks(self.late))))
        elif self.mean.late > 3 * _WORTH_ADVICE * self.step_time:
            found.append((self.mean.late, _IN_TURN))
        for time, text in sorted(found, reverse=True)[:4]:
            if time > _WORTH_ADVICE * self.step_time:
                yield text

    def _hosts_of(self, place: Place) -> int:
        """Of one of the groups that run it."""
        members = self._sites[place]["group"]
        ranks = (rank for rank, own in self.costs.items() if members in own.blocked_on)
        return len({self.profile.ranks[rank]["host"] for rank in ranks})

    def errors(self) -> list[tuple[str, ...]]:
        """The root mean square over all ranks' samples, largest first."""
        sums: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0])
        for record in self.profile.ranks.values():
            for each in record["errors"]:
                if 0 <= each["error"] <= 2 and 0 < each["samples"] < 2**63:
                    squares, count = sums[key := (each["codec"], each["name"])]
                    sums[key] = [
                        squares + each["error"] ** 2 * each["samples"],
                        count + each["samples"],
                    ]
        errors = sorted(((s / n) ** 0.5, *key) for key, (s, n) in sums.items())
        return [(f"{error:.2%}", codec, name) for error, codec, name in reversed(errors)]

    def notes(self) -> list[str]:
        records = self.profile.ranks
        steps = max((rank.steps for rank in self.costs.values()), default=0)
        warm_ups = [record["warm_up"] for record in records.values()]
        count, compiling = (max(w[key] for w in warm_ups) for key in ("steps", "compile_us"))
        notes = [f"The figures are from {steps:,} steady steps, without {count:,} that warmed up."]
        if compiling:
            notes[0] += f" Compile time was {compiling / 1e6:,.1f} s."
        if running := [rank for rank, record in records.items() if not record["finished"]]:
            notes.append(f"Note: {name_ranks(running)} had not ended: still running, or killed")
        if len(records) < self.profile.world_size:
            notes.append("Note: a wait for a rank with no profile counts as the wire's")
        return notes + [f"Note: {note}" for note in self.profile.notes]


_LATE = (
    "Look at what {who} does beyond the others: slow data loading, a larger batch, logging or "
    "checkpoints, or a busy or throttled processor."
)
_IN_TURN = "Ranks are late in turn. Even out their batches, and look for jitter in data loading."
_SLOW_LINK = "The link between hosts blocks {what}: {time} a step, as each rank sends {sent}."
_LESS_OFTEN = " Do more work for each exchange, with larger batches or accumulation."
_OWN = "The script waits {time} a step in its own {what}. Call it less often, or with async_op."
_EXPOSED = "Nothing overlaps {what}, which costs {time} a step."


def _remedies(
    place: Place, cost: Cost, site: Mapping[str, Any], hosts: int
) -> Iterator[tuple[str, float]]:
    """Only what the job has not done yet, and what would apply to this collective."""
    passes = [each.partition(":")[0] for each in (site["pipeline"] or "").split(",")]
    large, shared = cost.nbytes >= _LARGE * cost.calls, site["transport"] == "shared memory"
    if site["transport"] == "PyTorch":
        faster = large and hosts == 1 and place.kind == "all_reduce"
        yield _OWN + " On one host, comms.all_reduce may be quicker." * faster, cost.wire
        return
    if site["route"] == "backend" and site["group"].endswith("/cpu") and hosts == 1:
        yield "Add same_host to the pipeline, so that {what} can use shared memory.", cost.wire
    if cost.sent and large:
        encodable = place.dtype in _FLOATS and place.op in ("", "sum", "avg") and not place.codec
        yield _SLOW_LINK + (_how_to_encode(place, site) if encodable else _LESS_OFTEN), cost.wire
    if not shared and cost.overlapped < cost.wire / 10:
        remedy = " Give the step independent work to do meanwhile, as by cutting it in chunks."
        if site["pipeline"] is not None and not {"default", "overlap"} & {*passes}:
            remedy = " Add overlap to the pipeline."
        elif place.source.startswith("in "):  # DDP and FSDP2 choose when to wait.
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


def _how_to_encode(place: Place, site: Mapping[str, Any]) -> str:
    if site["pipeline"] is None and not (place.names or place.source.startswith("in ")):
        return " If it can bear the rounding, pass codec='int8'."
    if place.kind == "all_gather":
        return " compress:codec=int8:phase=forward sends fewer bytes, but rounds what is gathered."
    return " If it can bear the rounding, have compress:codec=int8 apply to it."
