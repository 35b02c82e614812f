"""The largest dumps and profiles that the commands read. docs/debugging.md lists these numbers."""

import stat
from pathlib import Path

FILE_BYTES = 512 << 20  # a record, or a graph for `replay`
SMALL_FILE_BYTES = 64 << 20  # a profile, a count of traffic, or a graph's text
RANKS = 1 << 20
STEPS = 1000  # with different names in one run, or of one graph
GROUPS = 1000  # of one rank
LINES = 500_000  # of a graph's text, and so its nodes
LARGEST_INTEGER = 2**63 - 1


def read_bytes(path: Path, limit: int = FILE_BYTES) -> bytes:
    """Raises ValueError, with the cause, unless it is a plain file of at most `limit` bytes."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe or a device may never end.
            raise ValueError("it is not a plain file")
        if status.st_size > limit:
            raise ValueError(f"it has {status.st_size:,} bytes, and the limit is {limit >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read it ({type(error).__name__})") from error


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it has {count:,} {what}, and the limit is {limit:,}")
