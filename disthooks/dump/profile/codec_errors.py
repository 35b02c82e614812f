"""The table of what a codec did to each tensor, over all ranks' samples."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from disthooks.dump.profile.reader import Profile

ERROR_HEADINGS = ("Adam error", "bias", "L2 error", "codec", "tensor")
_LARGEST_FIGURE = 1e100  # A larger one is damaged, and its square could overflow.


def codec_errors(profile: Profile) -> list[tuple[str, ...]]:
    """The largest error comes first. A figure that the profile lacks is a question mark."""
    by_tensor: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for record in profile.ranks.values():
        for each in record["errors"]:
            if 0 <= each["error"] <= 2 and 0 < each["samples"] < 2**63:
                by_tensor[each["codec"], each["name"]].append(each)
    rows = []
    for tensor, records in by_tensor.items():
        adam, l2 = (_root_mean_square(records, key) for key in ("adam_error", "error"))
        rows.append((adam, l2, _mean(records, "bias"), tensor))
    rows.sort(key=lambda row: row[0] or row[1] or 0, reverse=True)
    return [(_percent(adam), _percent(bias), _percent(l2), *name) for adam, l2, bias, name in rows]


def _mean(records: Sequence[dict[str, Any]], key: str, power: int = 1) -> float | None:
    usable = [each for each in records if abs(each.get(key, math.inf)) < _LARGEST_FIGURE]
    if not usable:
        return None
    figures = [each[key] ** power for each in usable]
    return statistics.fmean(figures, [each["samples"] for each in usable])


def _root_mean_square(records: Sequence[dict[str, Any]], key: str) -> float | None:
    mean = _mean(records, key, power=2)
    return mean and math.sqrt(mean)


def _percent(figure: float | None) -> str:
    # Adding 0 turns -0.0 into 0.0, so that a tiny bias does not print as -0.00%.
    return "?" if figure is None else f"{round(figure, 4) + 0:.2%}"
