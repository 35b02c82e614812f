"""The messages that ranks have left in their profiles: failures, hangs and bad values."""

from typing import Any

from disthooks.dump.profile.reader import Profile

_HEADINGS = {
    "failure": "The job failed",
    "hang": "A wait had not ended",
    "non-finite": "A bad value",
    "outlier": "An unusual gradient",
    "drift": "Drift",
    "pause": "A pause",
}
_SHOWN, _LONGEST = 12, 20_000  # findings, and characters of each


def findings_of(profile: Profile) -> list[tuple[bool, str]]:
    """Whether each is a fault, and its text. The gravest comes first.

    Several ranks may have left one under the same key. The latest then counts, except that the
    first failure is the cause of the others.
    """
    by_key: dict[str, dict[str, Any]] = {}
    found = [each for record in profile.ranks.values() for each in record.get("findings", ())]
    for each in sorted(found, key=lambda each: each["time"]):
        if each["kind"] in _HEADINGS and (each["kind"] != "failure" or each["key"] not in by_key):
            by_key[each["key"]] = each
    ordered = sorted(by_key.values(), key=lambda each: [*_HEADINGS].index(each["kind"]))
    shown = [
        (each["kind"] != "pause", f"{_HEADINGS[each['kind']]}: {each['text'][:_LONGEST]}")
        for each in ordered[:_SHOWN]
    ]
    return shown + [(False, f"{len(ordered) - _SHOWN} more are not shown.")] * (
        len(ordered) > _SHOWN
    )
