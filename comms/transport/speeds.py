"""Times a link and the codec, so that `codec=auto` can tell whether encoding pays."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from comms.codecs import AUTO_CODEC, kernels_for, tiling_of
from comms.transport.base import Outcome, Transport

_LONG_ENOUGH = 0.04  # seconds. Messages grow fourfold until one takes this long.
# Encoding always takes the device's time, and runs slower in a real step than here, while most of
# the link's time is hidden behind other work. With this, the benchmark breaks even where we switch.
_MARGIN = 5.0


class Speeds(NamedTuple):
    """In bytes of a float32 tensor a second, for an all-reduce over the whole group."""

    link: float
    codec: float  # to encode, and to add up and decode; 0 without FBGEMM

    def favour_encoding(self, dtype: torch.dtype) -> bool:
        saved = dtype.itemsize - AUTO_CODEC.bytes_a_value
        return saved * self.codec > _MARGIN * 4 * self.link

    def __str__(self) -> str:
        return f"the link carries {rate_text(self.link)}, and int8 handles {rate_text(self.codec)}"

    @staticmethod
    def agreed(each_rank: Sequence[Sequence[float]], lanes: int) -> "Speeds":
        """The group's speeds, from the median of what its ranks measured on their lanes."""
        return Speeds(*(lanes * statistics.median(each) for each in zip(*each_rank, strict=True)))


def rate_text(bytes_a_second: float) -> str:
    return f"{bytes_a_second * 8e-9:.3g} Gbit/s"


def usual_bucket(device: torch.device) -> int:
    return (4 if device.type == "cpu" else 25) << 20


def time_link(
    wire: Transport | None,
    everyone: Transport,
    finish: Callable[[Outcome], list[Tensor]],
    device: torch.device,
    most_bytes: int,
) -> float:
    """The wire's bytes a second, timed with growing messages. Each of `everyone` calls it.

    The ranks keep in step, because their wires may share one link.
    """

    def seconds(values: Tensor) -> float:
        taken = _timed(lambda: wire and finish(wire.all_reduce([values], "sum", 0, 1)), device)
        mine = torch.tensor([taken], dtype=torch.float32, device=device)
        return float(finish(everyone.all_reduce([mine], "max", 0, 1))[0])

    values = torch.zeros(most_bytes // 4, dtype=torch.float32, device=device)
    latency = min(seconds(values[:1]) for _ in range(3))
    for shift in (6, 4, 2, 0):
        some = values[: len(values) >> shift]
        if (taken := seconds(some)) > _LONG_ENOUGH:
            break
    again = 4 if taken < _LONG_ENOUGH else 1
    taken = min(taken, *(seconds(some) for _ in range(again)))
    return some.nbytes / max(taken - latency, taken / 2)


def time_codec(device: torch.device, nbytes: int) -> float:
    values = torch.arange(nbytes // 4, dtype=torch.float32, device=device).sin_()
    try:
        kernels = kernels_for(AUTO_CODEC, values)
    except ImportError:
        return 0.0

    tiling = tiling_of(AUTO_CODEC, [values.shape])

    def round_trip() -> None:
        packet = kernels.encode(tiling, [values], 0.5)
        kernels.decode_into(tiling, [values], [packet, packet])

    return values.nbytes / min(_timed(round_trip, device) for _ in range(5))


def _timed(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    started = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - started
