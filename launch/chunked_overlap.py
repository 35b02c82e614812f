"""Cuts a matmul and its all-reduce in pieces, so that one travels while the next is computed."""

from torch import fx, ops

from disthooks import PassContext

aten, PIECES = ops.aten, 4


def chunked_overlap(graph: fx.Graph, ctx: PassContext) -> None:
    for part in ctx.parts("all_reduce"):
        mm = part.input
        while mm.target in (aten.reshape.default, aten.view.default) and len(mm.users) == 1:
            mm = mm.all_input_nodes[0]
        if mm.target not in (aten.mm.default, aten.addmm.default) or len(mm.users) > 1:
            ctx.skip(part.collective, "it sums no matmul that only it reads")
        elif part.nbytes:  # The size is not symbolic.
            rows, sums = len(mm.meta["val"]), []
            for start in range(0, rows, step := -(-rows // PIECES)):
                args: list = list(mm.args)
                for place, tensor in enumerate(args[:-1]):  # the left factor, and any bias
                    if tensor.meta["val"].shape[:-1] == (rows,):
                        args[place] = ctx.call(aten.slice.Tensor, tensor, 0, start, start + step)
                piece = ctx.call(mm.target, *args, **mm.kwargs)
                sums.append(ctx.emit("all_reduce", piece, like=part.collective))
            whole = ctx.call(aten.cat.default, sums)
            ctx.replace(part.result, ctx.call(aten.reshape.default, whole, ctx.sizes(part.input)))
