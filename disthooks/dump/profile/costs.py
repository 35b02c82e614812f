"""Works out what each collective cost each rank, and who kept the others waiting.

A collective ends at about the same moment on all its ranks. So the least time that any of them was
blocked in one call is what the call itself costs. The others spent the rest waiting for a peer.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from disthooks.dump import shared
from disthooks.dump.profile.reader import Place, Profile

_EARLY_SHARE, _EARLY_MICROSECONDS = 0.1, 1000  # An early rank waits longer than most by both.


class Cost(NamedTuple):
    """For one step. Times are in microseconds."""

    calls: float = 0
    nbytes: float = 0
    sent: float = 0
    late: float = 0
    wire: float = 0
    codec: float = 0
    overlapped: float = 0

    @property
    def blocked(self) -> float:
        return self.late + self.wire + self.codec


def total(costs: Iterable[Cost], divisor: int = 1) -> Cost:
    return Cost(*(sum(column) / divisor for column in zip(*costs, strict=True)))


@dataclass
class RankCosts:
    steps: int
    step_time: float
    pauses: list[float]  # by how much each unusually long step passed a usual one
    places: dict[Place, Cost] = field(default_factory=dict)
    blocked_on: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by rank set
    unseen: set[str] = field(default_factory=set)  # where it may have waited without our knowing

    @property
    def blocked(self) -> float:
        return sum(self.blocked_on.values())

    @property
    def late(self) -> float:
        return sum(cost.late for cost in self.places.values())


def costs_of(profile: Profile) -> dict[int, RankCosts]:
    """For the ranks that have steady steps."""
    records = profile.ranks
    warm_ups = {number for record in records.values() for number in record["warm_up"]["numbers"]}
    sums = {rank: _steady(record, warm_ups) for rank, record in records.items()}
    least_call: dict[tuple[str, int], int] = {}
    least_mean: dict[tuple[str, Place], float] = {}
    for rank, record in records.items():
        groups = [site["group"] for site in record["sites"]]
        for site, number, blocked in record["sample"]:
            if blocked < least_call.get(call := (groups[site], number), blocked + 1):
                least_call[call] = blocked
        for site, (calls, _, _, blocked, _, _) in sums[rank][2].items():
            key, mean = (groups[site], Place.of(record["sites"][site])), blocked / max(calls, 1)
            least_mean[key] = min(mean, least_mean.get(key, mean))
    return {
        rank: _split(record, *sums[rank], _pauses(record, warm_ups), least_call, least_mean)
        for rank, record in records.items()
        if sums[rank][0] and sums[rank][1]
    }


def _steady(record: Mapping[str, Any], warm_ups: set[int]) -> tuple[int, int, dict[int, list[int]]]:
    parts = [
        record["steady"],
        *(each for each in record["apart"] if each["number"] not in warm_ups),
    ]
    rows = defaultdict(list)
    for part in parts:
        for row in part["sites"]:
            rows[row[0]].append(row)
    sites = {site: [*map(sum, zip(*own, strict=True))][1:] for site, own in rows.items()}
    return sum(part["steps"] for part in parts), sum(part["us"] for part in parts), sites


def _pauses(record: Mapping[str, Any], warm_ups: set[int]) -> list[float]:
    longest = [each["us"] for each in record["apart"] if each["number"] not in warm_ups]
    steps, elapsed = record["steady"]["steps"], record["steady"]["us"]
    usual = elapsed / steps if steps else statistics.median(longest or [0])
    return [each - usual for each in longest if each > 3 * usual]


def _split(
    record: Mapping[str, Any],
    steps: int,
    elapsed: int,
    sums: Mapping[int, list[int]],
    pauses: list[float],
    least_call: Mapping[tuple[str, int], int],
    least_mean: Mapping[tuple[str, Place], float],
) -> RankCosts:
    sites, costs = record["sites"], RankCosts(steps, elapsed / steps, pauses)
    costs.unseen.update(record.get("unseen", ()))
    own, least = [0] * len(sites), [0] * len(sites)
    for site, number, blocked in record["sample"]:
        own[site] += blocked
        least[site] += least_call[sites[site]["group"], number]
    for site, (calls, nbytes, sent, blocked, codec, overlapped) in sums.items():
        group, place = sites[site]["group"], Place.of(sites[site])
        # The sample sees ranks that are late in turn. The means see a rare wait that it missed.
        sampled = blocked * least[site] / own[site] if own[site] else blocked
        unavoidable = min(sampled, calls * least_mean[group, place], blocked)
        codec_time = min(codec, unavoidable)
        times = (blocked - unavoidable, unavoidable - codec_time, codec_time, overlapped)
        cost = total([Cost(calls, nbytes, sent, *times)], steps)
        costs.places[place] = total([cost, costs.places.get(place, Cost())])
        costs.blocked_on[group.partition("/")[0]] += cost.blocked
        if sites[site].get("untimed"):
            costs.unseen.add(f"the wait for {place.kind} ({place.where})")
    return costs


def by_place(costs: Mapping[int, RankCosts]) -> dict[Place, Cost]:
    """The mean of the ranks that run each, costliest first."""
    each: dict[Place, list[Cost]] = defaultdict(list)
    for rank in costs.values():
        for place, cost in rank.places.items():
            each[place].append(cost)
    means = {place: total(own, len(own)) for place, own in each.items()}
    return dict(sorted(means.items(), key=lambda item: -item[1].blocked))


def late_ranks(costs: Mapping[int, RankCosts]) -> dict[int, float]:
    """Each with its delay in a step. A profile has only means, which stand for all quartiles."""

    def waits(own: RankCosts, blocked: float) -> Any:
        return shared.Waits(*[blocked / own.step_time] * 3)

    summaries = {
        rank: shared.RankWaits(
            own.step_time / 1e6,
            waits(own, own.blocked),
            {group: waits(own, blocked) for group, blocked in own.blocked_on.items()},
            is_partial=bool(own.unseen),
        )
        for rank, own in costs.items()
    }
    return {rank: delay.at_least * 1e6 for rank, delay in shared.late_ranks(summaries).items()}


def early_ranks(costs: Mapping[int, RankCosts]) -> dict[int, float]:
    """Each with how much longer than most it waits for its peers."""
    usual = statistics.median_high([own.late for own in costs.values()] or [0])
    extra = {rank: own.late - usual for rank, own in costs.items()}
    least = {r: max(_EARLY_SHARE * own.step_time, _EARLY_MICROSECONDS) for r, own in costs.items()}
    return {rank: time for rank, time in extra.items() if time > least[rank]}
