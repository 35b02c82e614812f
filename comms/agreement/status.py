"""What each rank says about itself twice a second."""

from typing import Any, NotRequired, TypedDict


class Blocked(TypedDict):
    ledger: str
    group: str
    position: int | None  # None where ranks are not checked
    what: str
    timeout: float
    may_be_skipped: bool  # a plain collective, or one that a pass added
    proposal: NotRequired[str]  # what it waits for the others to accept, ahead of `position`
    skipped: NotRequired[int]  # the first position that an exception made it skip
    other_threads: NotRequired[bool]  # which may be what its peers wait for
    overdue: NotRequired[bool]  # The timeout has run out.
    broken: NotRequired[str]  # what the backend said of a lost connection


class Status(TypedDict):
    beat: int
    process: list[str]
    heads: dict[str, tuple[int, int]]  # by ledger: collectives announced, and their hash
    reached: dict[str, tuple[int, str]]  # by ledger: collectives started, and the last of them
    blocked: NotRequired[Blocked]
    plain: NotRequired[dict[str, tuple[int, str | None]]]  # by group: its `PlainProgress`
    dead: NotRequired[list[int]]  # ranks of its host that are gone
    left: NotRequired[str]  # why, or "" for a normal exit
    notes: NotRequired[dict[str, Any]]  # that the job's attachments leave for its neighbours
    failed_passes: NotRequired[int]
    failure: NotRequired[str]  # of the last pass, until this rank carries on
