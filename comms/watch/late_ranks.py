"""Decides which ranks are late, for the live warning and for `disthooks report`.

The ranks of a collective all leave it at about the same moment, so the one that waits least came
last. A rank that is late only because it was held up on another group has waited as long as its
peers in all, and so is not named.

`report` loads this file without torch, so it imports nothing of ours.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

# A delay counts from this share of a step. One of under a millisecond must take a larger share.
_LEAST_SHARE, _TINY_DELAY, _LEAST_SHARE_IF_TINY = 0.05, 1e-3, 0.25


class Waits(NamedTuple):
    """The quartiles of the share of a step that a rank is blocked. A rare long wait moves none."""

    low: float
    median: float
    high: float
    calls: float = 0.0  # in a step


class RankWaits(NamedTuple):
    step: float  # in seconds
    in_all: Waits
    groups: Mapping[str, Waits]
    is_partial: bool = False  # It has waits that were not timed, so it may only seem to be late.


class Delay(NamedTuple):
    """Seconds in a step."""

    usual: float
    at_least: float  # in three steps out of four


def late_ranks(ranks: Mapping[int, RankWaits]) -> dict[int, Delay]:
    """The ranks that keep a usual rank of some group waiting."""
    groups: dict[str, dict[int, Waits]] = defaultdict(dict)
    for rank, own in ranks.items():
        for name, waits in own.groups.items():
            groups[name][rank] = waits
    late: dict[int, Delay] = {}
    for here in groups.values():
        usual, usual_in_all = _usual(here.values()), _usual(ranks[r].in_all for r in here)
        least = min(waits.median for waits in here.values())
        for rank, waits in here.items():
            step, in_all = ranks[rank].step, ranks[rank].in_all
            share = min(usual.low - waits.high, usual_in_all.low - in_all.high)
            matters = share > (_LEAST_SHARE_IF_TINY if share * step < _TINY_DELAY else _LEAST_SHARE)
            steps_alike = abs(waits.calls - usual.calls) <= usual.calls / 4
            if matters and steps_alike and _is_near(least, waits.median, usual.median):
                delay = Delay((usual_in_all.median - in_all.median) * step, share * step)
                late[rank] = max(late.get(rank, delay), delay)
    # A rank may be slow itself, as a pipeline's last stage is, and still wait for a slower one.
    least = min((ranks[rank].in_all.median for rank in late), default=0.0)
    most = max((own.in_all.median for own in ranks.values()), default=0.0)
    return {
        rank: delay
        for rank, delay in late.items()
        if _is_near(least, ranks[rank].in_all.median, most) and not ranks[rank].is_partial
    }


def _usual(waits: Iterable[Waits]) -> Waits:
    ordered = sorted(waits, key=lambda each: each.median)
    return ordered[len(ordered) // 2]


def _is_near(least: float, own: float, other: float) -> bool:
    return own - least < (other - least) / 4
