"""What each rank says about itself twice a second, and how to tell that one is dead."""

import contextlib
import functools
import os
from pathlib import Path
from typing import NotRequired, TypedDict


class Blocked(TypedDict):
    ledger: str
    group: str
    position: int | None  # None where ranks are not checked
    what: str
    added: bool  # by a pass
    proposal: NotRequired[str]  # what it waits for the others to accept, ahead of `position`
    skipped: NotRequired[int]  # the first position that an exception made it skip
    other_threads: NotRequired[bool]  # which may be what its peers wait for
    overdue: NotRequired[float]  # the timeout, once it has run out
    broken: NotRequired[str]  # what the backend said of a lost connection


class Status(TypedDict):
    beat: int
    process: list[str]
    heads: dict[str, tuple[int, int]]  # by ledger: collectives announced, and their hash
    reached: dict[str, tuple[int, str]]  # by ledger: collectives started, and the last of them
    blocked: NotRequired[Blocked]
    eager: NotRequired[dict[str, tuple[int, str | None]]]  # see `compat.gloo_collectives`
    dead: NotRequired[list[int]]  # neighbours seen to be gone
    left: NotRequired[str]  # why, or "" for a normal exit
    failed_passes: NotRequired[int]
    failure: NotRequired[str]  # of the last pass, until this rank carries on


@functools.cache
def host_identity() -> str:
    """Equal for processes that share a kernel, process ids and a network. "" if unknown."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return boot + os.readlink("/proc/self/ns/pid") + os.readlink("/proc/self/ns/net")
    return ""


def process_identity() -> list[str]:
    pid = str(os.getpid())
    return [host_identity(), pid, _start_time(pid) or ""]


def is_dead(process: list[str]) -> bool:
    """Only a process on this host can be known dead. A silent one may just hold the GIL."""
    host, pid, started = process
    return bool(host) and host == host_identity() and _start_time(str(int(pid))) != started


def _start_time(pid: str) -> str | None:
    try:
        state, *rest = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    except (OSError, IndexError):
        return None
    return None if state in "ZX" else rest[18]
