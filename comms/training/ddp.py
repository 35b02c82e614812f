"""The communication hook for stock DistributedDataParallel."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from comms import compat
from comms.codecs import codec_named
from comms.dispatch.communicator import Pending
from comms.dispatch.eager import call_for


class _HookState:
    def __init__(self, codec: str | None, group: dist.ProcessGroup | None) -> None:
        self.codec, self.group = codec, group
        self.started: list[tuple[Pending, Tensor, Future[Tensor]]] = []
        self.stream: Any = None

    def finish(self) -> None:
        started, self.started = self.started, []
        for pending, buffer, future in started:
            results = pending.result()
            if results[0].data_ptr() != buffer.data_ptr():
                torch.cat(results, out=buffer)
            future.set_result(buffer)


def _average_bucket(state: _HookState, bucket: dist.GradBucket) -> Future[Tensor]:
    buffer = bucket.buffer()
    if buffer.is_sparse:
        raise TypeError("comms.ddp_hook cannot average sparse gradients")
    # Apart, so that a small gradient does not share a codec's row with a large one.
    sizes = [parameter.numel() for parameter in bucket.parameters()]
    inputs = list(buffer.split(sizes)) if state.codec else [buffer]
    future: Future[Tensor] = Future(devices=[] if buffer.is_cpu else [buffer.device])
    call = call_for(buffer, "avg", state.group, state.codec)
    with torch.profiler.record_function("comms::ddp_hook"):
        if call.bound.communicator.links.gloo:
            if not state.started and compat.backward_id() >= 0:
                compat.after_backward(state.finish)  # DDP can skip its last bucket.
            state.started.append((call.pending(inputs, overwrite=True), buffer, future))
            if bucket.is_last():
                state.finish()
        else:
            # All of it is queued now, on a stream of its own. A step left for later could land
            # inside a CUDA graph, or among the user's collectives in an order that ranks differ on.
            device = torch.get_device_module(buffer.device)
            state.stream = state.stream or device.Stream()
            state.stream.wait_stream(device.current_stream())
            with device.stream(state.stream):
                state.started.append((call.pending(inputs, overwrite=True), buffer, future))
                state.finish()
    return future


def ddp_hook(
    codec: str | None = None, group: dist.ProcessGroup | None = None
) -> tuple[object, Callable[[Any, dist.GradBucket], Future[Tensor]]]:
    """The `(state, hook)` for `DistributedDataParallel.register_comm_hook`.

    Each bucket travels while the rest of the backward pass runs. Pass the group that DDP has.
    """
    if codec is not None:
        codec_named(codec).require()
    return _HookState(codec, group), _average_bucket
