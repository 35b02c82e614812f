"""Carries the all-gathers and reduce-scatters of FSDP2.

Its buffers are flat. They have a row for each rank, and in each row a piece of every parameter.
"""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.dispatch.communicator import Pending
from comms.dispatch.eager import Call, call_for
from comms.training.routing import Encoding, Piece, Routing, Share, divide


class _Work(dist.Work):
    """FSDP2 waits for it when it needs the weights, so a prefetch travels behind other work."""

    def __init__(self, finish: Callable[[], object]) -> None:
        super().__init__()
        self._finish: Callable[[], object] | None = finish

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        finish, self._finish = self._finish, None
        if finish:
            finish()
        return True


class ShardCollectives:
    """For one set of parameters that FSDP2 gathers together.

    Each method takes the `pieces` of a row, and `stock`, which does the same through the backend.
    """

    def __init__(self, routing: Routing) -> None:
        self.routing = routing
        self._divide = functools.lru_cache(16)(divide)

    def all_gather(
        self,
        output: Tensor,
        value: Tensor,
        group: dist.ProcessGroup,
        async_op: bool,
        pieces: tuple[Piece, ...],
        stock: Callable[[], dist.Work | None],
    ) -> dist.Work | None:
        sizes, shares = self._shares(pieces, value, len(value), self.routing.weights)
        calls = self._calls("all_gather", value, "", group, shares)
        gloo = calls[0].communicator.links.gloo
        if not shares[0].codec and not gloo:
            return calls[0].carry([value], stock)
        with compat.profiled("comms::all_gather", [value]):
            if shares[0].codec:
                columns, mine = output.view(group.size(), -1).split(sizes, 1), value.split(sizes)
                shards = [each.view(p.shape) for each, p in zip(mine, pieces, strict=True)]
                started = [
                    call.gather_pieces(share.of(columns), share.of(shards))
                    for call, share in zip(calls, shares, strict=True)
                ]
                work = _Work(functools.partial(_finish, started, shares, columns))
            else:
                work = _Work(calls[0].gather_into(output, value).result)
        if gloo or async_op:
            return work
        work.wait()  # This only orders streams. FSDP2 has made the current one its own.
        return None

    def reduce_scatter(
        self,
        output: Tensor,
        value: Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp,
        pieces: tuple[Piece, ...],
        stock: Callable[[], object],
    ) -> None:
        """FSDP2 goes on to read `output` without a wait."""
        name, factor = compat.reduction_of(op)
        sizes, shares = self._shares(pieces, value, len(output), self.routing.gradients)
        calls = self._calls("reduce_scatter", value, name, group, shares)
        if not shares[0].codec and not calls[0].communicator.links.gloo:
            calls[0].carry([value], stock)
            return
        with compat.profiled("comms::reduce_scatter", [value]):
            if shares[0].codec:
                apart = _apart(value, pieces, group.size())
                started = [c.pending(s.of(apart)) for c, s in zip(calls, shares, strict=True)]
                _finish(started, shares, output.split(sizes))
            else:
                output.copy_(calls[0].pending([value]).result()[0])
            if factor != 1:
                output.mul_(factor)

    def _shares(
        self, pieces: tuple[Piece, ...], value: Tensor, row: int, encodings: Sequence[Encoding]
    ) -> tuple[list[int], list[Share]]:
        sizes = [piece.numel for piece in pieces]
        # A tensor subclass can send what it likes, and a second, smaller mesh has other shards.
        known = row and sum(sizes) == row
        return sizes, self._divide(
            pieces, value.dtype, encodings if known else (), len(value) // max(row, 1)
        )

    def _calls(
        self, kind: str, value: Tensor, op: str, group: dist.ProcessGroup, shares: list[Share]
    ) -> list[Call]:
        way = self.routing.way(kind, "in FSDP2")
        return [call_for(value, op, group, share.codec, share.names, way) for share in shares]


def _apart(value: Tensor, pieces: Sequence[Piece], ranks: int) -> list[Tensor]:
    """Each parameter's whole gradient, in its shape. On a GPU, that is one launch for all."""
    apart = [value.new_empty(ranks, piece.numel) for piece in pieces]
    torch.split_with_sizes_copy(value.view(ranks, -1), [p.numel for p in pieces], 1, out=apart)
    shapes = ((ranks * piece.shape[0], *piece.shape[1:]) for piece in pieces)
    return [each.view(shape) for each, shape in zip(apart, shapes, strict=True)]


def _finish(started: list[Pending], shares: list[Share], outputs: Sequence[Tensor]) -> None:
    for pending, share in zip(started, shares, strict=True):
        results = zip(pending.result(), targets := share.of(outputs), strict=True)
        compat.copy_each(targets, [result.view(target.shape) for result, target in results])
