import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Graph

from comms import codec_dtypes
from disthooks.context import PassContext
from disthooks.graph.collectives import Collective, Part
from disthooks.pass_base import Pass
from disthooks.passes.options import require_choice, require_size


@dataclass(frozen=True)
class Compress(Pass):
    """Send floats in fewer bytes. This loses precision, so it is not part of `default`."""

    codec: str = "int8"
    min_kb: float = 64  # below this, a message's time is its latency
    group: str | None = None
    phase: str | None = None
    exclude: str | None = None  # a pattern for the parameters that stay exact

    def __post_init__(self) -> None:
        require_size(self, "min_kb")
        require_choice(self, "phase", ("forward", "backward", "inference", "export"))
        codec_dtypes(self.codec)
        if self.exclude is not None:
            name_pattern(self.exclude)

    def apply(self, graph: Graph, ctx: PassContext) -> None:
        for collective in ctx.collectives():
            if reason := self._why_not(collective, ctx):
                ctx.skip(collective, reason)
                continue
            parts = collective.parts
            exact = self._exact_parts(parts)
            lossy = [part for part in parts if part not in exact]
            if not lossy or (exact and _nbytes(lossy) < self._min_bytes):
                ctx.skip(collective, "what exclude leaves of it is nothing, or less than min_kb")
                continue
            if exact:  # They leave the bucket for one of their own.
                apart = [part for part in parts if part in exact]
                results = ctx.emit(collective.kind, [part.input for part in apart], like=collective)
                ctx.replace([part.result for part in apart], results)
                ctx.count("kept exact", len(apart))
            min_bytes = 0 if collective.weights else self._min_bytes
            ctx.update(collective, codec=self.codec, min_bytes=min_bytes)
            ctx.count("compressed")

    @property
    def _min_bytes(self) -> int:
        return int(self.min_kb * 1024)

    def _why_not(self, collective: Collective, ctx: PassContext) -> str | None:
        if self.group is not None and collective.group != ctx.group(self.group):
            return f"it is not on the group {self.group!r}"
        if collective.weights:
            # Lossy weights change the model itself, so every graph of it must get the same ones.
            if self.phase != "forward":
                return "it gathers weights, which only phase=forward compresses"
        elif self.phase not in (None, ctx.phase):
            return f"it is not in the phase {self.phase!r}"
        if "codec" in collective.options:
            return f"an earlier pass has made it {collective.codec or 'exact'}"
        if collective.group_size == 1:
            return "its group has one rank"
        if collective.kind == "broadcast":
            return "it is a broadcast, which is to give all ranks the root's own values"
        if collective.op not in (None, "sum", "avg"):
            return f"it is a {collective.op}, not a sum or an average"
        if collective.dtype not in codec_dtypes(self.codec):
            return f"{self.codec} is not for {collective.dtype}"
        # An all-to-all's size is local, and a symbolic one unknown. Those decide as they run.
        size = None if collective.kind == "all_to_all" else collective.nbytes
        if size is not None and size < self._min_bytes:
            return "it is smaller than min_kb"
        return None

    def _exact_parts(self, parts: Sequence[Part]) -> set[Part]:
        named = [part for part in parts if part.parameters or part.weights]
        sizes = (self._min_bytes if part.nbytes is None else part.nbytes for part in named)
        names = (part.parameters + part.weights + part.aliases for part in named)
        are_weights = any(part.weights for part in parts)
        chosen = choose(self, are_weights, list(zip(names, sizes, strict=True)))
        exact = {*named} - {named[place] for place in chosen}
        # A loss or a count must not lose precision just because it shares a bucket.
        small = [part for part in parts if part not in named and _nbytes([part]) < self._min_bytes]
        is_known = all(part.nbytes is not None for part in parts)
        if is_known and _nbytes(small) < self._min_bytes <= _nbytes(parts) - _nbytes(small):
            exact.update(small)
        return exact


def choose(
    compress: Compress, are_weights: bool, tensors: Sequence[tuple[tuple[str, ...], int]]
) -> list[int]:
    """The one rule for which parameters of a collective are encoded, in a graph or not.

    It takes the names and the bytes of each, and gives the places of those that get the codec. A
    weight is judged by itself, since the backward pass gathers it in other company.
    """
    least, pattern = compress.min_kb * 1024, compress.exclude and name_pattern(compress.exclude)
    chosen = [
        place
        for place, (names, nbytes) in enumerate(tensors)
        if not (pattern and any(map(pattern.search, names)))
        and (nbytes >= least or not are_weights)
    ]
    return chosen if sum(tensors[place][1] for place in chosen) >= least else []


def _nbytes(parts: Sequence[Part]) -> int:
    return sum(part.nbytes or 0 for part in parts)


def name_pattern(pattern: str) -> re.Pattern[str]:
    """Matches a regular expression anywhere in a name, or a shell pattern against all of it."""
    if not isinstance(pattern, str) or not pattern or re.search("[,:]", pattern):
        raise ValueError(
            f"compress: exclude must be a pattern with no comma or colon, like 'norm|bias', "
            f"not {pattern!r}"
        )
    shell = "|".join(f"^{fnmatch.translate(each)}" for each in pattern.split("|"))
    if re.search(r"(^|\|)\*", pattern):  # Like `*.bias`, which is no regular expression.
        return re.compile(shell)
    try:
        return re.compile(f"{re.compile(pattern).pattern}|{shell}")
    except re.error as error:
        raise ValueError(f"compress: exclude={pattern} is no regular expression: {error}") from None
