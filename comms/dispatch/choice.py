"""Chooses the transport for a collective. All ranks of its group must choose alike."""

from collections.abc import Sequence

from torch import Tensor

from comms.codecs import AUTO, codec_named
from comms.dispatch.links import Links
from comms.spec import EXCHANGES, Spec
from comms.transport import custom_all_reduce
from comms.transport.base import Transport
from comms.transport.compressed import Compressed
from comms.transport.hierarchical import Hierarchical
from comms.transport.shared_memory import REDUCERS, SharedMemory


def choose(spec: Spec, links: Links, inputs: Sequence[Tensor]) -> Transport:
    """Without a codec, the choice depends on nothing of the inputs but their dtype."""
    may_bypass = spec.route == "same_host"
    by_hosts = may_bypass and spec.kind not in EXCHANGES
    if spec.kind == "broadcast" and not links.gloo:  # The route's trial on a GPU has no broadcast.
        by_hosts = False
    if spec.codec and not links.fake and _worth_encoding(spec, links, inputs):
        codec = codec_named(spec.codec)
        if by_hosts and links.hierarchy:
            return Hierarchical(links.hierarchy, codec)
        if memory := may_bypass and links.shared_memory:
            return Compressed(memory, lambda: memory, codec, spec.min_bytes)
        return Compressed(links.backend, lambda: links.later_backend, codec, spec.min_bytes)
    if not may_bypass:
        return links.backend
    if links.peer_buffers and custom_all_reduce.serves(spec):
        return custom_all_reduce.CustomAllReduce(links.backend, links.peer_buffers)
    if spec.op and (inputs[0].dtype, spec.op) not in REDUCERS:
        return links.backend
    if by_hosts and links.gloo and links.hierarchy:  # NCCL knows the hosts by itself.
        return Hierarchical(links.hierarchy, None)
    return links.shared_memory or links.backend


def first_memory(transport: Transport, kind: str) -> SharedMemory | None:
    """The shared memory in which such a collective begins, and so waits for peers at its start."""
    if isinstance(transport, Hierarchical):
        wire: object = transport.first_wire(kind)
    else:
        wire = transport.wire if isinstance(transport, Compressed) else transport
    return wire if isinstance(wire, SharedMemory) else None


def _worth_encoding(spec: Spec, links: Links, inputs: Sequence[Tensor]) -> bool:
    # An all-to-all's lengths differ by rank, so each of its messages decides.
    if spec.kind != "all_to_all" and (
        spec.size == 1 or sum(value.nbytes for value in inputs) < spec.min_bytes
    ):
        return False
    return spec.codec != AUTO or links.encoding_pays(spec.route == "same_host", inputs[0].dtype)
