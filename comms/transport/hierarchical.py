"""Collectives of a group that spans hosts, in which each byte leaves a host only once."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from comms.codecs import Codec, Tiling, tiling_of
from comms.codecs.tiling import portions
from comms.shapes import as_bytes, carve, scattered_shape
from comms.transport.backend import Backend
from comms.transport.base import Outcome, Wire, sit_out, then
from comms.transport.compressed import Compressed, all_gather_encoded
from comms.transport.lanes import Lanes
from comms.transport.packing import ALIGN, all_gather_packed, side_by_side


class Hierarchy(NamedTuple):
    """The links of the route between hosts. `base.then` explains the `later` ones."""

    lanes: Lanes
    near: Wire  # to the ranks of this host
    later_near: Wire
    far: Backend | None  # along this rank's lane, if it is in one
    later_far: Callable[[], Wire]


class Hierarchical:
    """Reduces exactly within each host, exchanges along the lanes, and shares within each host.

    A codec is for the exchange alone. An all-to-all has nothing to gain here.
    """

    name = "hierarchy"

    def __init__(self, links: Hierarchy, codec: Codec | None) -> None:
        self.rank, self.size = links.lanes.rank, links.lanes.size
        self._links, self._lanes, self.codec = links, links.lanes, codec
        self._weight = len(links.lanes.near) / self.size  # of this host's average
        self._encoding: Compressed | None = None
        if links.far and codec:
            self._encoding = Compressed(links.far, links.later_far, codec, weight=self._weight)

    def first_wire(self, kind: str) -> Wire | None:
        hands_over = len(self._lanes.near) > self._lanes.count
        return self._links.far if kind == "all_gather" and not hands_over else self._links.near

    def all_reduce(self, inputs: list[Tensor], op: str, tag: int, donated: int) -> Outcome:
        """Reduce-scatters within hosts, all-reduces along lanes, and gathers within hosts."""
        lanes, far, first = self._lanes, self._links.far, inputs[0]
        run, shapes = self._padded(inputs), [value.shape for value in inputs]
        length = sum(each.numel() for each in run)
        lengths = [length // lanes.count] * lanes.count
        if self.codec:  # The lanes get whole rows, so that each column keeps its own scale.
            cut = portions(tiling_of(self.codec, shapes), _offsets(shapes), length, lanes.count)
            lengths, portion = [each.length for each in cut], cut[lanes.number]
        counts = lanes.near_shares(lengths)
        if first.is_cpu:  # Shared memory writes to many tensors as quickly as to one.
            outputs = [x if donated >> i & 1 else torch.empty_like(x) for i, x in enumerate(inputs)]
            targets = self._padded(outputs)
        else:
            targets = [first.new_empty(length)]
            outputs = carve(targets[0], shapes, ALIGN)

        def exchange(mine: list[Tensor]) -> Outcome:
            if far and not self._encoding:
                return far.all_reduce(mine, self._weigh(mine[0], op), tag, 1)
            if not self._encoding or not portion.offsets:
                return sit_out(mine)
            matrices = _matrices_in(mine[0], portion.tiling, portion.offsets)
            summed = self._encoding.all_reduce_tiled(portion.tiling, matrices, op, tag, matrices)
            return then(summed, lambda _: mine)

        def share(mine: list[Tensor]) -> Outcome:
            shared = self._links.later_near.gather_shares(targets, mine[0], counts, tag)
            return then(shared, lambda _: outputs)

        reduced = self._links.near.reduce_shares(run, counts, op, tag)
        return then(then(reduced, exchange, first.device), share, first.device)

    def all_gather(
        self, inputs: Sequence[Tensor], tag: int, into: Sequence[Tensor] = (), adds: bool = False
    ) -> Outcome:
        """Gathers from all ranks. With a codec each encodes first, so all get the same bits."""
        if self.codec:
            return all_gather_encoded(self, self.codec, inputs, tag, into, adds)
        return all_gather_packed(self, inputs, tag)

    def all_gather_into(self, output: Tensor, value: Tensor, tag: int) -> Outcome:
        lanes, links, width = self._lanes, self._links, value.nbytes
        own, rows = as_bytes(value), as_bytes(output).view(self.size, width).unbind()
        collected: Outcome = [own]
        if len(lanes.near) > lanes.count:
            clients, server = lanes.handovers(width)
            room = own.new_empty(sum(clients))
            collected = links.near.all_to_all_into(room, own, clients, server, tag)

        def exchange(mine: list[Tensor]) -> Outcome:
            if not links.far:
                return sit_out(mine)
            counts = lanes.host_shares(width)
            return links.far.gather_shares([mine[0].new_empty(sum(counts))], mine[0], counts, tag)

        def share(mine: list[Tensor]) -> Outcome:
            targets, counts = [rows[rank] for rank in lanes.in_order()], lanes.lane_shares(width)
            shared = links.later_near.gather_shares(targets, mine[0], counts, tag)
            return then(shared, lambda _: [output])

        return then(then(collected, exchange, value.device), share, value.device)

    def reduce_scatter(self, inputs: Sequence[Tensor], op: str, tag: int) -> Outcome:
        lanes, links, first = self._lanes, self._links, inputs[0]
        shapes = [scattered_shape(value, self.size) for value in inputs]
        if len(inputs) == 1 and first.numel() % (self.size * ALIGN) == 0:
            rows = first.view(self.size, first.numel() // self.size).unbind()
        else:
            rows = side_by_side(inputs, self.size).unbind()
        width = len(rows[0])

        def exchange(mine: list[Tensor]) -> Outcome:
            if not links.far:
                return sit_out(mine)
            if not self._encoding:
                counts = lanes.host_shares(width)
                return links.far.reduce_shares(mine, counts, self._weigh(mine[0], op), tag)
            tiling, counts = tiling_of(self._encoding.codec, shapes), lanes.host_shares(1)
            total = mine[0].new_empty(counts[links.far.rank], width)
            parts, sums = (
                _matrices_in(each, tiling, _offsets(shapes))
                for each in (mine[0].view(sum(counts), width), total)
            )
            summed = self._encoding.reduce_parts(tiling, parts, sums, counts, op, tag)
            return then(summed, lambda _: [total.view(-1)])

        def hand_over(mine: list[Tensor]) -> Outcome:
            result = mine[0].new_empty(width)
            clients, server = lanes.handovers(result.nbytes)
            arriving, leaving = as_bytes(result), as_bytes(mine[0])
            handed = links.later_near.all_to_all_into(arriving, leaving, server, clients, tag)
            return then(handed, lambda _: [result])

        run = [rows[rank] for rank in lanes.in_order()]
        reduced = links.near.reduce_shares(run, lanes.lane_shares(width), op, tag)
        outcome = then(reduced, exchange, first.device)
        if len(lanes.near) > lanes.count:
            outcome = then(outcome, hand_over, first.device)
        return then(outcome, lambda mine: carve(mine[0], shapes, ALIGN))

    def broadcast(self, value: Tensor, root: int, tag: int) -> Outcome:
        """The root's host shares the bytes. Each lane takes a cut to the other hosts."""
        lanes, links = self._lanes, self._links
        host = next(index for index, ranks in enumerate(lanes.hosts) if root in ranks)
        cuts = value.tensor_split(lanes.count)
        counts = lanes.near_shares([len(each) for each in cuts])
        mine = cuts[lanes.number] if links.far else value[:0]

        def exchange(_: list[Tensor]) -> Outcome:
            return links.far.broadcast(mine, host, tag) if links.far else sit_out([])

        def share(_: list[Tensor]) -> Outcome:
            if root in lanes.near:
                return [value]
            return links.later_near.gather_shares([value], mine, counts, tag)

        if root in lanes.near:
            shared = links.near.broadcast(value, lanes.near.index(root), tag)
        else:
            shared = links.near.broadcast(value[:0], 0, tag)
        return then(then(shared, exchange, value.device), share, value.device)

    def _padded(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The tensors with zeros between them, so that each is aligned and the lanes divide all."""
        whole = ALIGN * self._lanes.count
        zeros, run, length = None, [], 0
        for index, tensor in enumerate(tensors, 1):
            length += tensor.numel()
            run.append(tensor)
            if missing := -length % (whole if index == len(tensors) else ALIGN):
                zeros = tensor.new_zeros(whole * len(tensors)) if zeros is None else zeros
                run.append(zeros[whole * (index - 1) :][:missing])
                length += missing
        return run

    def _weigh(self, reduced: Tensor, op: str) -> str:
        """Scales a host's average by its share of the ranks. Returns the op between hosts."""
        if op != "avg":
            return op
        reduced.mul_(self._weight)
        return "sum"


def _offsets(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Where each tensor starts in a buffer that pads them to `ALIGN`."""
    lengths = (math.prod(shape) for shape in shapes[:-1])
    return (0, *itertools.accumulate(length + -length % ALIGN for length in lengths))


def _matrices_in(buffer: Tensor, tiling: Tiling, offsets: Sequence[int]) -> list[Tensor]:
    pairs = zip(offsets, tiling.matrices, strict=True)
    return [buffer.narrow(-1, offset, matrix.length) for offset, matrix in pairs]


def passes_trial(links: Hierarchy, finish: Callable[[Outcome], list[Tensor]], device: str) -> bool:
    """All ranks run each collective on whole numbers, whose sums are the same in any order."""
    route, rank, size = Hierarchical(links, None), links.lanes.rank, links.lanes.size
    ramp = torch.arange(size * 40, dtype=torch.float32, device=device) % 251
    mine, total = ramp + rank, ramp * size + size * (size - 1) // 2
    (reduced,) = finish(route.all_reduce([mine], "sum", 0, 0))
    (scattered,) = finish(route.reduce_scatter([mine], "sum", 0))
    (gathered,) = finish(route.all_gather([ramp.chunk(size)[rank]], 0))
    pairs = ((reduced, total), (scattered, total.chunk(size)[rank]), (gathered, ramp))
    return all(torch.equal(*pair) for pair in pairs)
