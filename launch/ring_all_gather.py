"""A ring all-gather that is interleaved with its matmul.

Each rank multiplies the piece that it has, while it passes that piece on to the next rank.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from disthooks import Part, PassContext

aten = torch.ops.aten


def ring_all_gather(graph: fx.Graph, ctx: PassContext) -> None:
    for part in ctx.parts("all_gather"):
        whole, dim = _gathered(part)
        shape = whole.meta["val"].shape
        matmuls = [mm for mm in _matmuls(whole, shape[-1]) if not ctx.depends(mm.args[-1], part)]
        if not matmuls or dim == len(shape) - 1:
            ctx.skip(part, "no matmul takes its pieces as rows")
            continue
        size, me = part.collective.group_size, part.collective.group_rank
        ring, arrived = [(place + 1) % size for place in range(size)], [part.input]
        for _ in range(size - 1):
            arrived.append(ctx.emit("permute", arrived[-1], like=part, to=ring))
            ctx.update(arrived[-1], codec=None)  # Rounding at each hop would leave ranks unequal.
        pieces = [arrived[(me - place) % size] for place in range(size)]  # in the group's order
        new = {whole: ctx.call(torch.cat, pieces, dim)}  # for other readers, such as backward
        for mm in matmuls:
            *bias, _, weight = mm.args
            products = [ctx.call(_linear, piece, weight, *bias) for piece in pieces]
            new[mm] = ctx.call(torch.flatten, ctx.call(torch.cat, products, dim), 0, -2)
        ctx.replace(list(new), list(new.values()))
        ctx.count("rings")


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.nn.functional.linear(x, weight.T, bias)


def _gathered(part: Part) -> tuple[fx.Node, int]:
    """The gathered tensor, and its dimension. For any but the first, PyTorch splits and joins."""
    users: Any = list(part.result.users)
    if [user.target for user in users] == [aten.split.Tensor] and users[0].args[2:] in ((), (0,)):
        pieces = sorted(users[0].users, key=lambda piece: piece.args[1])
        cat, *others = {user for piece in pieces for user in piece.users}
        joins_all = cat.target is aten.cat.default and cat.args[0] == pieces and not others
        if joins_all and len(pieces) == len(users[0].meta["val"]) == part.collective.group_size:
            return cat, (*cat.args, 0)[1] % cat.meta["val"].dim()
    return part.result, 0


def _matmuls(node: fx.Node, width: int) -> Iterator[Any]:
    """Those whose left factor is the tensor, reshaped to rows of this width, with a plain bias."""
    for user in node.users:
        if user.target in (aten.reshape.default, aten.view.default):
            yield from _matmuls(user, width)
        elif user.target in (aten.mm.default, aten.addmm.default) and not user.kwargs:
            *bias, left, _ = (each.meta["val"] for each in user.args)  # type: ignore[union-attr]
            is_rows = user.args[-2] is node and statically_known_true(left.shape[1] == width)
            if is_rows and all(each.dim() == 1 for each in bias):
                yield user
