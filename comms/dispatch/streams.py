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

from comms import compat
from comms.transport.base import Outcome, Transfer


def has_streams(device_type: str) -> bool:
    return device_type != "cpu" and hasattr(getattr(torch, device_type, None), "current_stream")


class StreamPairs:
    """Gives each calling stream two streams of its own, which it uses in turn.

    With two, one collective is encoded while the one before it travels. Callers do not share a
    pair. It would make them wait for each other, and in a CUDA graph nothing else protects the
    pair's memory while a caller reads it.
    """

    def __init__(self, priority: int = 0) -> None:
        self._priority = priority
        self._pairs: dict[Any, list[Any]] = {}  # by the caller's stream

    @contextlib.contextmanager
    def use_next(self, device: torch.device) -> Iterator[Any]:
        """Makes the next stream the current one, behind all that the caller has queued."""
        module = torch.get_device_module(device)
        with torch.accelerator.device_index(device.index):
            caller = module.current_stream()
            pair = self._pairs.setdefault(caller, [None, None])
            pair.append(stream := pair.pop(0) or module.Stream(priority=self._priority))
            stream.wait_stream(caller)
            with module.stream(stream):
                yield stream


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
        """Queues the steps on a side stream. The result waits for them, then does local work."""
        module = torch.get_device_module(device)
        with self._streams.use_next(device) as side:
            outcome: Outcome = first
            while isinstance(outcome, Transfer):
                outcome.work.wait()
                if not outcome.continues_on:
                    break
                outcome = outcome.finish()
            (done := module.Event()).record()

        def finish() -> list[Tensor]:
            results = outcome.finish() if isinstance(outcome, Transfer) else outcome
            assert isinstance(results, list)
            # PyTorch's streams come from a small pool, so other code may allocate on this one.
            # A CUDA graph has its own memory, and a wait here could leave the stream unjoined.
            if has_streams(device.type) and not compat.is_recording(device.type):
                _protect_memory_of(side, module.current_stream(device), results)
            return results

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
    _protect_memory_of(starter, current, results)
    return results


def _protect_memory_of(owner: Any, user: Any, results: list[Tensor]) -> None:
    """Keeps `owner` from reusing memory that `user` has read, or the results.

    A wait protects the buffers. `record_stream` would keep them from reuse until the GPU has
    caught up with the host, which can be a whole step later.
    """
    owner.wait_stream(user)
    for result in results:
        result.record_stream(user)
