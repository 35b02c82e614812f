from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph, Node

from disthooks.compat.tracing import same_shape
from disthooks.context import PassContext
from disthooks.graph import order
from disthooks.graph.collectives import ORIGINS, STOCK_WAIT, Collective, Origin, erase
from disthooks.graph.values import call, sizes, value
from disthooks.passes.base import Pass

aten = torch.ops.aten
# These keep the order of the elements.
_RESHAPES = {
    aten.alias.default,
    aten.clone.default,
    aten.reshape.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.view.default,
    aten._unsafe_view.default,
}
_PERMUTES = {aten.permute.default, aten.t.default, aten.transpose.int}


@dataclass(frozen=True)
class Merge(Pass):
    """all_reduce(a) + all_reduce(b) == all_reduce(a + b), so communicate once.

    So too for reduce-scatters. A repeated collective reuses the first one's result, and a
    collective on a group of one is a copy.
    """

    def apply(self, graph: Graph, ctx: PassContext) -> None:
        if ctx.collectives():
            _reuse_duplicates(graph, ctx)
            _merge_sums(graph, ctx)
            # Last, as other ranks may have a real collective here, which no sum merges across.
            _drop_lone(graph, ctx)


def _reuse_duplicates(graph: Graph, ctx: PassContext) -> None:
    collectives = ctx.collectives()
    region = order.regions(graph, collectives)
    firsts: dict[object, Collective] = {}
    for each in (c for c in collectives if c.wait.target is STOCK_WAIT):
        first = firsts.setdefault((each._spec, each.inputs, each._splits, region[each.node]), each)
        if first is not each:
            first.node.meta[ORIGINS] = (Origin.union(first._origins + each._origins),)
            with graph.inserting_before(each.wait):
                ctx.replace(each, _copy(first.wait))
            ctx.count("duplicates")


def _drop_lone(graph: Graph, ctx: PassContext) -> None:
    for each in ctx.collectives():
        if each._spec.size == 1 and each.wait.target is STOCK_WAIT:
            with graph.inserting_before(each.wait):
                ctx.replace(each, _reshaped(_copy(each.input), like=each.wait))
            ctx.count("on one rank")


def _copy(node: Node) -> Node:
    return node.graph.call_function(
        aten.clone.default, (node,), {"memory_format": torch.contiguous_format}
    )


def _is_addition(node: Node) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    total, terms = value(node), [value(term) for term in node.all_input_nodes]
    return all(
        isinstance(term, torch.Tensor)
        and term.dtype == total.dtype
        and same_shape(term.shape, total.shape)
        for term in terms
    )


def _sums(graph: Graph, region: dict[Node, int]) -> dict[Node, Node]:
    """For each node that feeds nothing but a sum, through views and additions: the whole sum."""
    total: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        if len(node.users) == 1 and region[user := next(iter(node.users))] == region[node]:
            if _is_addition(user):
                total[node] = total.get(user, user)
            elif user in total and _is_view(user) and user.args[0] is node:
                total[node] = total[user]
    return total


def _is_view(node: Node) -> bool:
    return node.target in _RESHAPES or node.target in _PERMUTES


def _merge_sums(graph: Graph, ctx: PassContext) -> None:
    collectives = ctx.collectives()
    region = order.regions(graph, collectives)
    total = _sums(graph, region)
    trees: dict[Node, list[Node]] = defaultdict(list)
    for node in reversed(total):
        trees[total[node]].append(node)
    terms: dict[Node, dict[object, list[Collective]]] = defaultdict(lambda: defaultdict(list))
    for each in collectives:
        linear = each.op in ("sum", "avg") and each.dtype != torch.bool
        if (
            linear
            and each.wait in total
            and each.wait.target is STOCK_WAIT
            and region[each.node] == region[each.wait]
        ):
            terms[total[each.wait]][each._spec].append(each)
    for root, classes in terms.items():
        tree = [*trees[root], root]
        for members in classes.values():
            if len(members) < 2:
                continue
            if members[0].kind == "reduce_scatter" and _permutes(tree, members):
                ctx.skip(members[0], "its sum permutes the scattered results")
                continue
            tree = _merge(tree, members)
            ctx.count("merged", len(members) - 1)
            ctx._unsorted = True


def _merge(tree: list[Node], members: Sequence[Collective]) -> list[Node]:
    """Rewrites the sum at the end of `tree`. Returns the nodes of the new sum, in order."""
    graph, root, last = tree[-1].graph, tree[-1], members[-1]
    scatter = last.kind == "reduce_scatter"
    with graph.inserting_before(last.node):
        terms = {member.wait: member.node.args[0] for member in members}
        if scatter:  # Before the scatter, the views do not fit. Only the order of elements matters.
            terms = {wait: _reshaped(term, terms[last.wait]) for wait, term in terms.items()}  # type: ignore[arg-type]
        summed = _partial_sum(tree, terms, views=not scatter)[root]  # type: ignore[arg-type]
        start = call(graph, last.node.target, summed, *last.node.args[1:])  # type: ignore[arg-type]
        result = call(graph, STOCK_WAIT, start)
    # Ranks that permuted differently would add unrelated elements.
    permutes = tuple(f"{n.name.split('_')[0]}{n.args[1:]}" for n in _permutes(tree, members))
    origin = Origin.union([member._origin for member in members])
    start.meta[ORIGINS] = (replace(origin, names=origin.names + permutes),)
    inner = {node for node in tree if _is_addition(node) or _is_view(node)}
    inner &= {next(iter(node.users)) for node in tree[:-1]}
    with graph.inserting_before(root):
        if scatter:
            result = _partial_sum(tree, {last.wait: result}, views=True)[root]
        others = {node: node for node in tree if node not in inner and node not in terms}
        rest = _partial_sum(tree, others, views=True)
        if others:
            result = call(graph, aten.add.Tensor, rest[root], result)
    root.replace_all_uses_with(result)
    for node in reversed(tree):
        if node in inner:
            graph.erase_node(node)
    for member in members:
        erase(member)
    kept = list(dict.fromkeys(rest.values()))
    return [*kept, *(term for term in result.all_input_nodes if term not in kept), result]


def _permutes(tree: Sequence[Node], members: Sequence[Collective]) -> list[Node]:
    """Those on the way from the members to the sum."""
    onward = {member.wait for member in members}
    for node in tree:
        if not onward.isdisjoint(node.all_input_nodes):
            onward.add(node)
    return [node for node in tree if node in onward and node.target in _PERMUTES]


def _partial_sum(tree: Sequence[Node], terms: dict[Node, Node], views: bool) -> dict[Node, Node]:
    """Builds the sum again from some of its terms. Maps each old node to its new one."""
    new: dict[Node, Node] = {}
    for node in tree:
        parts = [new[each] for each in node.all_input_nodes if each in new]
        if node in terms:
            new[node] = terms[node]
        elif len(parts) == 2:
            new[node] = call(node.graph, aten.add.Tensor, *parts)
        elif parts and views and _is_view(node):
            # A term may be laid out differently from its sum, and only `reshape` takes any layout.
            viewing = node.target in (aten.view.default, aten._unsafe_view.default)
            target = aten.reshape.default if viewing else node.target
            new[node] = call(node.graph, target, parts[0], *node.args[1:])  # type: ignore[arg-type]
        elif parts:
            new[node] = parts[0]
    return new


def _reshaped(node: Node, like: Node) -> Node:
    if same_shape(value(node).shape, value(like).shape):
        return node
    return call(node.graph, aten.reshape.default, node, sizes(like))
