"""The memory that the ranks of one host share.

It is an anonymous file, which other ranks open through /proc. It has no name to leave behind,
does not count against /dev/shm, and only the user's own processes can reach it.
"""

import mmap
import os
import secrets
from dataclasses import dataclass
from typing import Any

from comms.process import host_identity

MAX_RANKS = 64
_CONTROL_BYTES = 4096
_TOKEN_BYTES = 16


@dataclass(frozen=True)
class Layout:
    """Each rank has a control block and two slots."""

    ranks: int
    longest_slot: int = 128 << 10  # This stays in a core's cache.

    @property
    def slot_bytes(self) -> int:
        """The size of one slot, which keeps the whole file within 9 MiB."""
        return min(self.longest_slot, (4 << 20) // self.ranks // 4096 * 4096)

    @property
    def file_bytes(self) -> int:
        return self.ranks * (_CONTROL_BYTES + 2 * self.slot_bytes) + _TOKEN_BYTES


def create(layout: Layout) -> tuple[int, dict[str, Any]]:
    """A descriptor, to keep open until all have joined, and the offer to send them."""
    token = secrets.token_bytes(_TOKEN_BYTES)
    descriptor = os.memfd_create(f"disthooks-{token.hex()}")
    os.fchmod(descriptor, 0o600)
    os.posix_fallocate(descriptor, 0, layout.file_bytes)  # Fail now, not with SIGBUS later.
    os.pwrite(descriptor, token, layout.file_bytes - _TOKEN_BYTES)
    offer = {"host": host_identity(), "pid": os.getpid(), "fd": descriptor, "token": token.hex()}
    return descriptor, offer


def join(offer: dict[str, Any], layout: Layout) -> mmap.mmap | None:
    """Map the offered file. Finding its random token there proves that memory is shared."""
    if not host_identity() or offer["host"] != host_identity():
        return None
    path = f"/proc/{int(offer['pid'])}/fd/{int(offer['fd'])}"
    if not os.readlink(path).startswith(f"/memfd:disthooks-{offer['token']}"):
        return None
    with open(path, "r+b") as file:
        memory = mmap.mmap(file.fileno(), layout.file_bytes)
    return memory if memory[-_TOKEN_BYTES:].hex() == offer["token"] else None
