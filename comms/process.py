"""Names this process and its host, and tells whether another process has died."""

import contextlib
import functools
import os
from pathlib import Path


def host_identity() -> str:
    """Equal for processes that share a kernel, process ids and a network. "" if unknown.

    Those that differ in DISTHOOKS_HOST count as separate hosts all the same.
    """
    return _machine() and _machine() + os.environ.get("DISTHOOKS_HOST", "")


@functools.cache
def _machine() -> str:
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return boot + os.readlink("/proc/self/ns/pid") + os.readlink("/proc/self/ns/net")
    return ""


def process_identity() -> list[str]:
    pid = str(os.getpid())
    return [host_identity(), pid, _start_time(pid) or ""]


def is_dead(process: list[str]) -> bool:
    """Whether the process is known to have ended. Only one on this host can be."""
    host, pid, started = process
    return bool(host) and host == host_identity() and _start_time(str(int(pid))) != started


def _start_time(pid: str) -> str | None:
    try:
        state, *rest = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    except (OSError, IndexError):
        return None
    return None if state in "ZX" else rest[18]
