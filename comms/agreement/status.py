"""What each rank says about itself twice a second."""

import time
from typing import Any, NotRequired, TypedDict

LONG_WAIT = 30.0  # seconds, after which a wait is worth a message

# A path, a line and a function, and the lines of that call which recent samples have found.
Frame = tuple[str, int, str, list[int]]


class Blocked(TypedDict):
    ledger: str
    group: str
    position: int | None  # None where the ranks' calls cannot be matched by their numbers
    noun: str  # "collective", "message", or "group" for one that is being made
    what: str
    timeout: float
    since: float  # by the rank's own clock. It tells one wait from the next.
    seconds: float
    may_be_skipped: bool  # a plain collective, or one that a pass added
    proposal: NotRequired[str]  # what it waits for the others to accept, ahead of `position`
    skipped: NotRequired[int]  # the first position that an exception made it skip
    other_threads: NotRequired[bool]  # which may be what its peers wait for
    overdue: NotRequired[bool]  # The timeout has run out.
    broken: NotRequired[str]  # what the backend said of a lost connection
    # The rest is for a `StockWait`.
    stock: NotRequired[str]  # "host" or "device"
    uncertain: NotRequired[bool]
    only_started: NotRequired[bool]  # It holds the rank up only if a peer has not started it.


class Status(TypedDict):
    beat: int
    process: list[str]
    heads: dict[str, tuple[int, int]]  # by ledger: collectives announced, and their hash
    reached: dict[str, tuple[int, str]]  # by ledger: collectives started, and the last of them
    blocked: NotRequired[list[Blocked]]  # The likeliest to hold up its steps comes first.
    left: NotRequired[str]  # why, or "" for a normal exit
    notes: NotRequired[dict[str, Any]]  # that the job's attachments leave for its neighbours
    failed_passes: NotRequired[int]
    failure: NotRequired[str]  # of the last pass, until this rank carries on
    # The rest is there only while some rank is blocked.
    unchecked: NotRequired[dict[str, int]]  # by ledger that is not compared: calls started
    arrived: NotRequired[dict[str, int]]  # by ledger: those that a stuck GPU has started, if fewer
    plain: NotRequired[dict[str, tuple[int, str | None]]]  # by group: its `PlainProgress`
    dead: NotRequired[list[int]]  # ranks of its host that are gone
    inquiries: NotRequired[int]  # of the job so far. It shows how old a silent rank's status is.
    stands_still: NotRequired[bool]  # It has started no call for as long as a long wait takes.
    compiling: NotRequired[bool]  # now or of late
    stack: NotRequired[list[Frame]]  # if an inquiry has asked for it


def is_long(wait: Blocked) -> bool:
    return wait["seconds"] >= LONG_WAIT


def is_long_ago(moment: float) -> bool:
    return time.monotonic() - moment >= LONG_WAIT
