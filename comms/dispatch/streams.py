"""Orders a collective's work on a GPU's streams, so that no memory is reused while it is in use.

PyTorch gives freed memory to the next allocation on the stream that allocated it. So that stream
must first have waited for every other stream that used the memory.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from comms.transport.base import Outcome, Transfer


def has_streams(device_type: str) -> bool:
    return device_type != "cpu" and hasattr(getattr(torch, device_type, None), "current_stream")


class StreamPairs:
    """Gives each calling stream two streams of its own, which it uses in turn.

    With two, one collective is encoded while the one before it travels. Callers do not share a
    pair, because a caller reads the pair's memory, and the pair waits only for its current caller.
    """

    def __init__(self, priority: int = 0) -> None:
        self._priority = priority
        self._pairs: dict[Any, list[Any]] = {}  # by the caller's stream

    @contextlib.contextmanager
    def use_next(self, device: torch.device) -> Iterator[None]:
        """Makes the next stream the current one, behind all that the caller has queued."""
        module = torch.get_device_module(device)
        with torch.accelerator.device_index(device.index):
            caller = module.current_stream()
            pair = self._pairs.setdefault(caller, [None, None])
            pair.append(stream := pair.pop(0) or module.Stream(priority=self._priority))
            stream.wait_stream(caller)
            with module.stream(stream):
                yield


@dataclass(slots=True)
class _Queued:
    """Work on another stream, which ends with `event`."""

    event: Any
    device: torch.device  # It need not be the current one.
    buffers: object  # Memory that it uses must not go back to this stream's allocator before then.

    def wait(self) -> None:
        self.event.wait(torch.get_device_module(self.device).current_stream(self.device))
        self.buffers = None


class SideStreams:
    """Queues all steps of a collective at once, for a backend whose waits only order streams.

    A side stream does the waiting between the steps, so that the model's stream does not.
    """

    def __init__(self) -> None:
        # They have priority, or the link would idle while their kernels wait behind the model's.
        self._streams = StreamPairs(priority=-1)

    def queue(self, first: Transfer, device: torch.device) -> Transfer:
        """What is left for the caller is one event, and the local work behind the last step."""
        with self._streams.use_next(device):
            outcome: Outcome = first
            while isinstance(outcome, Transfer):
                outcome.work.wait()
                if not outcome.continues_on:
                    break
                outcome = outcome.finish()
            (done := torch.get_device_module(device).Event()).record()
        finish = outcome.finish if isinstance(outcome, Transfer) else outcome.copy
        # The first step refers to all memory of the caller's stream that any step uses.
        return Transfer(_Queued(done, device, buffers=first), finish)


def finish_across(
    starter: Any, current: Any, outcome: Outcome, finish: Callable[[], list[Tensor]]
) -> list[Tensor]:
    """Finishes a collective on the current stream, where another stream has started it.

    The buffers in `outcome`, and perhaps the results, belong to the starter or to its side streams.
    The argument keeps those buffers allocated until the starter waits for their last use.
    """
    current.wait_stream(starter)
    results = finish()
    starter.wait_stream(current)
    for result in results:
        result.record_stream(current)
    return results
