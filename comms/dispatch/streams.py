"""Queues all steps of a collective at once, for a backend whose waits only order streams."""

from dataclasses import dataclass
from typing import Any

import torch

from comms.transport.base import Outcome, Transfer


def has_streams(device_type: str) -> bool:
    return device_type != "cpu" and hasattr(getattr(torch, device_type, None), "current_stream")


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
    """Does the waiting between a collective's steps, so that the model's stream does not.

    Collectives take two streams in turn, so that one is encoded while the one before it travels.
    """

    def __init__(self) -> None:
        self._streams: list[Any] = [None, None]

    def queue(self, first: Transfer, device: torch.device) -> Transfer:
        """What is left for the caller is one event, and the local work behind the last step."""
        streams = torch.get_device_module(device)
        with torch.accelerator.device_index(device.index):
            # It has priority, or the link would idle while its kernels wait behind the model's.
            stream = self._streams.pop(0) or streams.Stream(priority=-1)
            self._streams.append(stream)
            stream.wait_stream(streams.current_stream())
            with streams.stream(stream):
                outcome: Outcome = first
                while isinstance(outcome, Transfer):
                    outcome.work.wait()
                    if not outcome.continues_on:
                        break
                    outcome = outcome.finish()
                (done := streams.Event()).record()
        finish = outcome.finish if isinstance(outcome, Transfer) else outcome.copy
        # The first step refers to all memory of the caller's stream that any step uses.
        return Transfer(_Queued(done, device, buffers=first), finish)
