"""All-reduce, norm becomes reduce-scatter, norm, all-gather: each rank norms its own rows."""

from torch import Tag, fx

from disthooks import PassContext


def sequence_parallel(graph: fx.Graph, ctx: PassContext) -> None:
    for part in ctx.parts("all_reduce"):
        like, shape = part.collective, part.input.meta["val"].shape
        # A norm is a mean over each row, among pointwise ops that read only it and weights.
        norm, has_mean, last = [part.result], False, len(shape) - 1
        for node in (node for node in graph.nodes if set(node.all_input_nodes) & set(norm)):
            name, tags = getattr(node.target, "__name__", ""), getattr(node.target, "tags", ())
            keepdim = True in (*node.args[2:], node.kwargs.get("keepdim"))
            is_mean = name in ("mean.dim", "var_mean.correction") and node.args[1] in ([last], [-1])
            others = [each.meta["val"] for each in node.all_input_nodes if each not in norm]
            weights = all(getattr(other, "ndim", 0) <= last for other in others)
            if weights and ((is_mean and keepdim) or name == "getitem" or Tag.pointwise in tags):
                norm, has_mean = [*norm, node], has_mean or is_mean
        if has_mean and last and part.nbytes and shape[0] % like.group_size == 0:
            shard = {node: node for node in graph.nodes}  # the same work, on this rank's rows
            shard[part.result] = ctx.emit("reduce_scatter", part.input, like=like)
            for node in norm[1:]:
                args, kwargs = fx.map_arg((node.args, node.kwargs), shard.__getitem__)
                shard[node] = ctx.call(node.target, *args, **kwargs)
            ends = [node for node in norm if not set(node.users) <= set(norm)]
            ctx.replace(ends, [ctx.emit("all_gather", shard[end], like=like) for end in ends])
            ctx.count("norms")
