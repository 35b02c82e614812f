import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from disthooks.context import PassContext
from disthooks.graph.collectives import Collective
from disthooks.pass_base import Pass
from disthooks.passes.cuts import Cut
from disthooks.passes.options import require_size
from disthooks.passes.pieces import CutCollective, run_in_pieces
from disthooks.passes.regions import Region
from disthooks.passes.rows import MATMULS, Size, is_decoding, shape_of, stretches

_MOST_PIECES = 64


@dataclass(frozen=True)
class Chunk(Pass):
    """Cut a collective and its work by tokens, so that one piece travels as another is computed.

    Which rows a piece of a collective holds depends on that collective alone. So ranks whose local
    work differs never add up different rows.
    """

    pieces: int = 4
    min_kb: float = 1024  # below this, more messages and smaller matmuls cost more than they hide

    def __post_init__(self) -> None:
        require_size(self, "min_kb")
        if not isinstance(self.pieces, int) or not 2 <= self.pieces <= _MOST_PIECES:
            wanted = f"a whole number from 2 to {_MOST_PIECES}"
            raise ValueError(f"chunk: pieces must be {wanted}, not {self.pieces!r}")

    def apply(self, graph: Graph, ctx: PassContext) -> None:
        if not (collectives := ctx.collectives()):
            return
        hidden, candidates = _hidden(graph, collectives), []
        for each in collectives:
            if reason := _why_not(each) or self._why_too_small(each, collectives):
                ctx.skip(each, reason)
            elif each in hidden:
                ctx.skip(each, "no later matmul needs its result, so overlap can hide it whole")
            else:
                candidates.append(CutCollective(each, each.parts[0].result, *self._cuts(each)))
        region = Region(stretches(graph, ctx), {c.collective.input: c.sent for c in candidates})
        chosen = []
        for candidate in candidates:
            each, result, sent, received = candidate
            is_fed = region.grow_to(each.input, sent, each.node)
            if region.grow_from(result, received) or is_fed:
                chosen.append(candidate)
            else:
                ctx.skip(each, "no matmul is next to it, through work on single tokens")
        if chosen:
            run_in_pieces(graph, ctx, chosen, region.steps)
            ctx.count("chunked", len(chosen))
            ctx.count("pieces", sum(candidate.sent.pieces for candidate in chosen))

    @property
    def _min_bytes(self) -> int:
        return int(self.min_kb * 1024)

    def _why_too_small(self, collective: Collective, others: Sequence[Collective]) -> str | None:
        if collective.kind == "all_to_all":  # The way there and the way back are judged alike.
            counts = _counts(collective)
            related = [c for c in others if c.kind == "all_to_all" and _counts(c) == counts]
        else:
            related = [collective]
            if statically_known_true(_own_rows(collective) < 2):
                return "it has a single row, as in decoding"
            if self._min_bytes and collective.nbytes is None and is_decoding(collective.input):
                return "it has one token for each sequence, as in decoding, and a symbolic batch"
        if all(not statically_known_true(_nbytes(each) < self._min_bytes) for each in related):
            return None
        return "it is smaller than min_kb"

    def _cuts(self, collective: Collective) -> tuple[Cut, Cut]:
        """How its input and its result are cut."""
        fake, ranks = collective.input.meta["val"], collective.group_size
        if collective.splits:
            row_bytes = math.prod(fake.shape[1:]) * fake.itemsize
            received, sent = (list(map(_value, each)) for each in collective.splits)
            return tuple(
                self._cut(each, row_bytes * ranks, self.pieces) for each in (sent, received)
            )  # type: ignore[return-value]
        rows, ways = _own_rows(collective), 1 if collective.kind == "all_reduce" else ranks
        pieces = min(self.pieces, rows // 2 + 1) if isinstance(rows, int) else self.pieces
        row_bytes = fake.shape[-1] * fake.itemsize * ways
        own, all = (self._cut([rows] * count, row_bytes, pieces) for count in (1, ways))
        return (all, own) if collective.kind == "reduce_scatter" else (own, all)

    def _cut(self, segments: Sequence[Size], row_bytes: Size, pieces: int) -> Cut:
        """A segment that turns out to be under `min_kb` goes whole, in the last piece."""
        shares = [rows // (2 * pieces - 2) for rows in segments]
        if self._min_bytes:
            large = (torch.sym_min(n * row_bytes // self._min_bytes, 1) for n in segments)
            shares = [share * is_large for share, is_large in zip(shares, large, strict=True)]
        return Cut(pieces, tuple(segments), tuple(shares))


def _why_not(collective: Collective) -> str | None:
    if collective.group_size == 1:
        return "its group has one rank"
    if collective.parameters or collective.weights:
        return "it carries weights or their gradients, which have no tokens"
    if collective.kind not in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
        return f"a {collective.kind} is not cut"
    if len(collective.inputs) > 1:
        return "an earlier pass has bucketed it"
    if len(shape_of(collective.input)) < 2:
        return "it has fewer than two dimensions, and so no rows"
    if any(user.target is torch.ops.aten.as_strided.default for user in collective.wait.users):
        return "its result is read by its strides"
    return None


def _hidden(graph: Graph, collectives: Sequence[Collective]) -> set[Collective]:
    """The collectives that some later matmul can run beside, and that none waits for."""
    needed: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in needed or node.target in MATMULS:
            needed.update(node.all_input_nodes)
    last = next((node for node in reversed(graph.nodes) if node.target in MATMULS), None)
    return {each for each in collectives if last and each.node < last and each.node not in needed}


def _own_rows(collective: Collective) -> Size:
    """The rows of one rank's part, or all rows for an all-reduce."""
    part = collective.parts[0]
    return math.prod(shape_of(part.result if collective.op else part.input)[:-1])


def _nbytes(collective: Collective) -> Size:
    fake = collective.input.meta["val"]
    ways = collective.group_size if collective.kind == "all_gather" else 1
    return fake.numel() * fake.itemsize * ways


def _counts(collective: Collective) -> set[str]:
    return {str(list(map(_value, each))) for each in collective.splits or ()}


def _value(size: Any) -> Size:
    return size.meta["val"] if isinstance(size, Node) else size
