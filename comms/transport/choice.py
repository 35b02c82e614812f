"""Chooses the transport for a collective. All ranks of its group must choose alike."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from comms.codecs import codec_named
from comms.spec import Spec
from comms.transport import custom_all_reduce
from comms.transport.backend import Backend
from comms.transport.base import Transport
from comms.transport.compressed import Compressed
from comms.transport.shared_memory import REDUCERS, SharedMemory


class Links(Protocol):
    """What connects a group's ranks. They set each link up together, when it is first read."""

    fake: bool  # The group moves no data.

    @property
    def backend(self) -> Backend: ...

    @property
    def shared_memory(self) -> SharedMemory | None: ...

    @property
    def peer_buffers(self) -> custom_all_reduce.Buffers | None: ...


def choose(spec: Spec, links: Links, inputs: Sequence[Tensor]) -> Transport:
    """Without a codec, the choice depends on nothing of the inputs but their dtype."""
    may_bypass = spec.route == "same_host"
    if spec.codec and not links.fake and _worth_encoding(spec, inputs):
        wire = (may_bypass and links.shared_memory) or links.backend
        return Compressed(wire, codec_named(spec.codec), spec.min_bytes)
    if not may_bypass:
        return links.backend
    if links.peer_buffers and custom_all_reduce.serves(spec):
        return custom_all_reduce.CustomAllReduce(links.backend, links.peer_buffers)
    if spec.op and (inputs[0].dtype, spec.op) not in REDUCERS:
        return links.backend
    return links.shared_memory or links.backend


def _worth_encoding(spec: Spec, inputs: Sequence[Tensor]) -> bool:
    if spec.kind == "all_to_all":  # Lengths differ by rank; each message decides.
        return True
    return spec.size > 1 and sum(value.nbytes for value in inputs) >= spec.min_bytes
