from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import getitem
from typing import Any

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
        key = (each._spec, each.inputs, each._splits, region[each.node])
        first = firsts.setdefault(key, each)
        if first is each:
            continue
        if each.op is None and not _is_free_to_keep(first.wait, each):
            ctx.skip(each, "it repeats an earlier one, whose result would have to stay in memory")
            firsts[key] = each
            continue
        # A rank that has summed the same two instead must not pass for one that agrees.
        repeat = replace(each._origin, names=("a repeat",))
        first.node.meta[ORIGINS] = (Origin.union([*first._origins, repeat]),)
        with graph.inserting_before(each.wait):
            ctx.replace(each, _copy(first.wait))
        ctx.count("duplicates")


def _is_free_to_keep(result: Node, repeat: Collective) -> bool:
    """Whether nothing new takes memory between the last use of `result` and that of the repeat."""
    aliases, last = [result], result
    for alias in aliases:
        aliases += [user for user in alias.users if _is_alias(user)]
        last = max(last, *alias.users) if alias.users else last
    while last < repeat.wait and (last := last.next) is not repeat.wait:
        if last is not repeat.node and not _is_alias(last) and torch.is_tensor(value(last)):
            return False
    return True


def _is_alias(node: Node) -> bool:

    return _is_view(node) or getattr(node.target, "is_view", False) or node.target is getitem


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
    terms: dict[Node, dict[object, list[Collective]]] = defaultdict(lambda: defaultdict(list))
    for each in collectives:
        linear = each.op in ("sum", "avg") and each.dtype != torch.bool
        plain = each.wait.target is STOCK_WAIT and region[each.node] == region[each.wait]
        if linear and plain and each.wait in total:
            terms[total[each.wait]][each._spec].append(each)
    for root, classes in terms.items():
        for members in (members for members in classes.values() if len(members) > 1):
            path = _path(members, root)
            if members[0].kind == "reduce_scatter" and any(n.target in _PERMUTES for n in path):
                ctx.skip(members[0], "its sum permutes the scattered results")
                continue
            root = _merge(members, path)
            ctx.count("merged", len(members) - 1)
            ctx._unsorted = True


def _path(members: Sequence[Collective], root: Node) -> list[Node]:
    """The views and additions between the members and their sum, each after its inputs."""
    backwards = {root: None}
    for member in members:
        stretch = [member.wait]
        while (user := next(iter(stretch[-1].users))) not in backwards:
            stretch.append(user)
        backwards.update(dict.fromkeys(reversed(stretch[1:])))
    return list(reversed(backwards))


def _merge(members: Sequence[Collective], path: Sequence[Node]) -> Node:
    """Rewrites the sum at the end of `path`, and returns the new one."""
    last, root = members[-1], path[-1]
    graph, scatter = root.graph, last.kind == "reduce_scatter"
    with graph.inserting_before(last.node):
        terms = {member.wait: member.input for member in members}
        if scatter:  # Before the scatter, the views do not fit. Only the order of elements matters.
            terms = {wait: _reshaped(term, like=last.input) for wait, term in terms.items()}
        summed = _partial_sum(path, terms, views=not scatter)
        start = graph.call_function(last.node.target, (summed, *last.node.args[1:]))  # type: ignore[arg-type]
        result = call(graph, STOCK_WAIT, start)
    # Ranks that permuted differently would add unrelated elements.
    permutes = tuple(f"permuted{node.args[1:]}" for node in path if node.target in _PERMUTES)
    origin = Origin.union([member._origin for member in members])
    start.meta[ORIGINS] = (replace(origin, names=origin.names + permutes),)
    merged = {*path, *terms}
    addends = (term for node in path if not _is_view(node) for term in node.all_input_nodes)
    others = {term: term for term in addends if term not in merged}
    with graph.inserting_before(root):
        if scatter:
            result = _partial_sum(path, {last.wait: result}, views=True)
        if others:
            result = call(graph, aten.add.Tensor, _partial_sum(path, others, views=True), result)
    root.replace_all_uses_with(result)
    for node in reversed(path):
        graph.erase_node(node)
    for member in members:
        erase(member)
    return result


def _partial_sum(path: Sequence[Node], terms: dict[Node, Node], views: bool) -> Node:
    """Builds the sum again with only these terms, each replaced by its value in `terms`."""
    new = dict(terms)
    for node in path:
        parts = [new[each] for each in node.all_input_nodes if each in new]
        if len(parts) == 2:
            new[node] = call(node.graph, aten.add.Tensor, *parts)
        elif parts and views and _is_view(node):
            # A term may be laid out differently from its sum, and only `reshape` takes any layout.
            viewing = node.target in (aten.view.default, aten._unsafe_view.default)
            target: Any = aten.reshape.default if viewing else node.target
            new[node] = call(node.graph, target, parts[0], *node.args[1:])
        elif parts:
            new[node] = parts[0]
    return new[path[-1]]


def _reshaped(node: Node, like: Node) -> Node:
    if same_shape(value(node).shape, value(like).shape):
        return node
    return call(node.graph, aten.reshape.default, node, sizes(like))
