"""Two network namespaces, joined by a veth pair that `tc tbf` holds to a given speed."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

ADDRESSES = ("10.213.0.1", "10.213.0.2")  # They exist only inside the namespaces.
INTERFACE = "link0"


class NoLink(Exception):
    pass


@contextlib.contextmanager
def slow_link(mbits: int = 1000) -> Iterator[list[list[str]]]:
    """Gives the command prefix that enters each namespace."""
    if not (shutil.which("ip") and shutil.which("tc")):
        raise NoLink("the slow link needs `ip` and `tc`: install iproute2")
    # A millisecond's worth may pass at once. With less, a quick link would miss its rate.
    shaping = f"tbf rate {mbits}mbit burst {max(128, mbits // 8)}kb latency 50ms"
    names = [f"disthooks-{os.getpid()}-{side}" for side in range(2)]
    try:
        for name in names:
            _run(f"ip netns add {name}")
        _run(f"ip -n {names[0]} link add {INTERFACE} type veth peer {INTERFACE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev {INTERFACE}")
            _run(f"ip -n {name} link set lo up")
            _run(f"ip -n {name} link set {INTERFACE} up")
            _run(f"tc -n {name} qdisc add dev {INTERFACE} root {shaping}")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def bytes_sent() -> int:
    """Inside a namespace: what its end of the link has sent, with the packets' headers."""
    return int(Path("/sys/class/net", INTERFACE, "statistics/tx_bytes").read_text())


def _run(command: str) -> None:
    result = subprocess.run(command.split(), capture_output=True, text=True)
    if result.returncode:
        raise NoLink(
            f"the slow link needs root and network namespaces; `{command}`: {result.stderr.strip()}"
        )
