"""Finds the row-wise work behind all-reduces that `sequence_parallel` keeps cut by tokens."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import networkx
import torch
from torch.fx import Graph, Node

from disthooks.context import PassContext
from disthooks.graph.collectives import Collective
from disthooks.passes.rows import (
    MATMULS,
    Recipe,
    Size,
    has_several_results,
    is_view,
    recipe_for,
    row_shape,
    same,
    shape_of,
    stretches,
    token_dims,
)

aten = torch.ops.aten
_CAST = torch.ops.prims.convert_element_type.default
_ROOTS = (aten.rsqrt.default, aten.sqrt.default)
# A rank may well take its own columns of a tensor that all ranks share, so these end a stream.
_PICKING = (
    *(op.default for op in (aten.cat, aten.permute, aten.slice_scatter, aten.split_with_sizes)),
    *(aten.select.int, aten.slice.Tensor, aten.split.Tensor),
)
_SYMBOLIC_WIDTH = 1 << 16  # stands in for any width that is not known
_NO_NORM = "no norm follows it, through work on single tokens"
_NEEDED_WHOLE = "its result is needed whole, or more would have to be gathered in its place"


class Stream(NamedTuple):
    """All-reduces whose results meet in row-wise work, such as a model's residual stream."""

    all_reduces: list[Collective]  # These become reduce-scatters.
    work: dict[Node, Recipe]  # It runs on this rank's tokens. In the graph's order.
    gathered: list[Node]  # the work that other nodes need whole
    sums: list[Node]  # sums of that work over all tokens
    replicated: set[Node]  # the results of the all-reduces that stay
    noise: set[Node]  # random tensors, for which any rank's values will do


def streams_behind(
    graph: Graph, ctx: PassContext, all_reduces: Sequence[Collective], tokens: Size
) -> tuple[list[Stream], dict[Collective, str]]:
    """Also gives the all-reduces that are left, each with the reason."""
    results = {each.parts[0].result: each for each in all_reduces}
    recipes = _row_wise_behind(graph, ctx, set(results), tokens)
    flow = networkx.DiGraph()
    flow.add_nodes_from(results)
    flow.add_edges_from(
        (each, node)
        for node, recipe in recipes.items()
        for each in recipe.row_inputs
        if each in recipes or each in results
    )
    streams, noise = [], _noise(graph)
    left: dict[Collective, str] = {}
    for component in sorted(networkx.weakly_connected_components(flow), key=min):
        nodes = sorted(component)
        gathered = _cheapest_gathers(flow, nodes, results, tokens)
        scattered = [node for node in nodes if node in results and node not in gathered]
        cut = set(scattered)
        for node in nodes:
            if any(each in cut and each not in gathered for each in flow.predecessors(node)):
                cut.add(node)
        has_norm = any(map(_is_norm, nodes))
        if not any(map(_is_norm, cut)):
            scattered = []
        reason = _NEEDED_WHOLE if has_norm else _NO_NORM
        left |= {results[n]: reason for n in nodes if n in results and n not in scattered}
        if scattered:
            sums = [u for n in sorted(cut - gathered) for u in n.users if _sums_tokens(u, tokens)]
            needed = set(cut)
            for node in reversed(nodes):
                needed.update(flow.predecessors(node) if node in needed else ())
            work = {node: recipes[node] for node in nodes if node in needed and node in recipes}
            members = [results[node] for node in scattered]
            streams.append(Stream(members, work, sorted(gathered & cut), sums, {*results}, noise))
    return streams, left


def _is_norm(node: Node) -> bool:
    """Whether it is the square root of one number for each token, or an op that has one."""
    if node.target is aten.native_layer_norm.default:
        return True
    is_root = node.target is aten.pow.Tensor_Scalar and node.args[1] in (0.5, -0.5)
    return (is_root or node.target in _ROOTS) and same(shape_of(node)[-1], 1)


def _row_wise_behind(
    graph: Graph, ctx: PassContext, results: set[Node], tokens: Size
) -> dict[Node, Recipe]:
    """The work that reads the results row by row, up to matmuls and fences."""
    stretch = stretches(graph, ctx)
    recipes: dict[Node, Recipe] = {}
    casts: dict[object, Node] = {}
    for node in list(graph.nodes):
        reached = [each for each in node.all_input_nodes if each in recipes or each in results]
        if not reached or node.target in (*MATMULS, *_PICKING):
            continue
        if not (recipe := recipe_for(node, tokens)):
            continue
        if any(each not in recipe.row_inputs or stretch[each] != stretch[node] for each in reached):
            continue
        # Autocast casts a norm's result once for each matmul that reads it. One gather will do.
        if node.target is _CAST and (first := casts.setdefault(node.args, node)) is not node:
            ctx.replace(node, first)
        else:
            recipes[node] = recipe
    return recipes


def _cheapest_gathers(
    flow: Any, nodes: Sequence[Node], results: dict[Node, Collective], tokens: Size
) -> set[Node]:
    """The fewest values to gather, from which all that is needed whole can be computed.

    It is a minimum cut. Of equal ones, networkx gives the latest, which leaves the most work cut.
    """
    network = networkx.DiGraph()
    network.add_nodes_from(("results", "readers"))
    for node in nodes:
        # A view is gathered as its base, so that the two go on sharing their memory.
        is_tensor = not has_several_results(node) and not is_view(node)
        cost = {"capacity": _row_size(node, tokens)} if is_tensor else {}
        network.add_edge((node, "in"), (node, "out"), **cost)
        network.add_edges_from(((node, "out"), (user, "in")) for user in flow.successors(node))
        if node in results:
            network.add_edge("results", (node, "in"))
        if any(_reads_whole(user, flow, tokens) for user in node.users):
            network.add_edge((node, "out"), "readers")
    _, (cut, whole) = networkx.minimum_cut(network, "results", "readers")
    return {node for node in nodes if (node, "in") in cut and (node, "out") in whole}


def _row_size(node: Node, tokens: Size) -> int:
    """In values. In bytes, one float32 result at the end would keep a whole bf16 model uncut."""
    widths = (n if isinstance(n, int) else _SYMBOLIC_WIDTH for n in row_shape(node, tokens))
    return max(math.prod(widths), 1)


def _reads_whole(user: Node, flow: Any, tokens: Size) -> bool:
    return not (user in flow or user.target is aten.sym_size.int or _sums_tokens(user, tokens))


def _sums_tokens(node: Node, tokens: Size) -> bool:
    if node.target is not aten.sum.dim_IntList or not node.meta["val"].is_floating_point():
        return False
    arguments: Any = node.args
    source, dims = arguments[:2]
    summed = sorted(dim % len(shape_of(source)) for dim in dims or ())
    return summed == list(range(token_dims(source, tokens)))


def _noise(graph: Graph) -> set[Node]:
    """The random ops, and the nodes that are computed from those alone, like dropout's masks."""
    noise: set[Node] = set()
    for node in graph.nodes:
        tensors = [each for each in node.all_input_nodes if shape_of(each)]
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_drawn = is_random and (not tensors or "rand" in str(node.target))
        if is_drawn or (tensors and noise.issuperset(tensors)):
            noise.add(node)
    return noise
