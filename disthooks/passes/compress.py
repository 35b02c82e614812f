from dataclasses import dataclass, replace

from torch.fx import Graph, Node

from comms import compat, session
from comms.codecs import codec_named
from disthooks.context import PassContext
from disthooks.errors import unknown
from disthooks.graph.collectives import Collective, emit, respecify
from disthooks.passes.base import Pass, require_size

_PHASES = ("forward", "backward", "inference", "export")


@dataclass(frozen=True)
class Compress(Pass):
    """Send floats in fewer bytes. This loses precision, so it is not part of `default`."""

    codec: str = "int8"
    min_kb: float = 64  # below this, a message's time is its latency
    group: str | None = None
    phase: str | None = None

    def __post_init__(self) -> None:
        require_size(self, "min_kb")
        if self.phase is not None and self.phase not in _PHASES:
            raise unknown("phase", self.phase, _PHASES)
        codec_named(self.codec).require()

    def apply(self, graph: Graph, ctx: PassContext) -> None:
        for collective in ctx.collectives():
            if reason := self._why_not(collective, ctx):
                ctx.skip(collective, reason)
                continue
            ctx.count("compressed")
            if exact := self._stowaways(collective):
                self._compress_all_but(exact, collective, ctx)
            else:
                respecify(collective, codec=self.codec, min_bytes=self._min_bytes)

    @property
    def _min_bytes(self) -> int:
        return int(self.min_kb * 1024)

    def _why_not(self, collective: Collective, ctx: PassContext) -> str | None:
        if self.group is not None and collective.group != _group_name(self.group):
            return f"it is not on the group {self.group!r}"
        if self.phase not in (None, ctx.phase):
            return f"it is not in the phase {self.phase!r}"
        if collective._spec.size == 1:
            return "its group has one rank"
        if collective.op not in (None, "sum", "avg"):
            return f"it is a {collective.op}, not a sum or an average"
        if not codec_named(self.codec).shrinks(collective.dtype):
            return f"{self.codec} is not for {collective.dtype}"
        # An all-to-all's size is local, and a symbolic one unknown. Those decide as they run.
        size = None if collective.kind == "all_to_all" else collective.nbytes
        if size is not None and size < self._min_bytes:
            return "it is smaller than min_kb"
        return None

    def _stowaways(self, bucket: Collective) -> list[int]:
        """A loss or a count must not lose precision just because it shares a bucket."""
        sizes = [numel * bucket.dtype.itemsize for numel in bucket._numels or ()]
        if len(sizes) < 2:
            return []
        origins = bucket._origins
        small = [
            i for i, n in enumerate(sizes) if n < self._min_bytes and not origins[i].is_gradient
        ]
        exact = sum(sizes[index] for index in small)
        return small if exact < self._min_bytes <= sum(sizes) - exact else []

    def _compress_all_but(self, exact: list[int], bucket: Collective, ctx: PassContext) -> None:
        lossy = [index for index in range(len(bucket.inputs)) if index not in exact]
        coded = replace(bucket._spec, codec=self.codec, min_bytes=self._min_bytes)
        results: dict[int, Node] = {}
        with bucket.node.graph.inserting_before(bucket.node):
            for indices, spec in ((exact, bucket._spec), (lossy, coded)):
                inputs, origins = (
                    [items[i] for i in indices] for items in (bucket.inputs, bucket._origins)
                )
                results.update(zip(indices, emit(inputs, spec, origins), strict=True))  # type: ignore[arg-type]
        ctx.replace(bucket, [results[index] for index in sorted(results)])


def _group_name(name: str) -> str:
    """PyTorch's name for a dimension of the mesh, or for a group that the user made."""
    names = {raw: raw for raw in compat.groups().values()}
    names |= {group.group_desc.removeprefix("mesh_"): raw for group, raw in compat.groups().items()}
    names |= session.current().reporter.group_names
    if name not in names:
        raise unknown("group", name, names)
    return names[name]
