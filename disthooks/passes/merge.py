from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from disthooks.context import PassContext
from disthooks.graph.collectives import Collective
from disthooks.pass_base import Pass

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
Left = dict[Node, tuple[Collective, str]]  # the collectives that are left alone so far, and why


@dataclass(frozen=True)
class Merge(Pass):
    """all_reduce(a) + all_reduce(b) == all_reduce(a + b), so communicate once.

    So too for reduce-scatters. A repeated collective reuses the first one's result, and a
    collective on a group of one is a copy.
    """

    def apply(self, graph: Graph, ctx: PassContext) -> None:
        # Each step takes out what it rewrites, and may give a better reason for what it does not.
        left = {each.node: (each, _first_reason(each)) for each in ctx.collectives()}
        if left:
            _reuse_duplicates(graph, ctx, left)
            _merge_sums(graph, ctx, left)
            # Last, as other ranks may have a real collective here, which no sum merges across.
            _drop_lone(ctx, left)
        for collective, reason in left.values():
            ctx.skip(collective, reason)


def _is_free(collective: Collective) -> bool:
    return len(collective.inputs) == 1 and not collective.options.get("alone")


def _is_linear(collective: Collective) -> bool:
    """Whether terms may be added first. Integer averages round, and float16 can overflow."""
    dtype = collective.dtype
    ops = ("sum", "avg") if dtype.is_floating_point or dtype.is_complex else ("sum",)
    return collective.op in ops and dtype not in (torch.bool, torch.float16)


def _first_reason(collective: Collective) -> str:
    if not _is_free(collective):
        return "an earlier pass has bucketed it, or asked for it to travel alone"
    if collective.kind == "broadcast":
        return "only a broadcast's root can tell whether it repeats another"
    if collective.op not in ("sum", "avg"):
        return "it is no sum or average, and repeats no other"
    if not _is_linear(collective):
        return f"adding its {collective.dtype} terms first could change the result"
    return "its result goes elsewhere than into a sum with another like it"


def _traits(each: Collective) -> object:
    return (each.kind, each.group, each.op, each.to, each.device, frozenset(each.options.items()))


def _regions(graph: Graph, ctx: PassContext) -> dict[Node, int]:
    """Numbers the stretches between fences and broadcasts.

    Only the root's graph shows what a broadcast sends. Other ranks may give one buffer to several.
    """
    broadcasts = {each.node for each in ctx.collectives() if each.kind == "broadcast"}
    ends = (node in broadcasts or ctx.is_fence(node) for node in graph.nodes)
    return dict(zip(graph.nodes, accumulate(ends), strict=True))


def _reuse_duplicates(graph: Graph, ctx: PassContext, left: Left) -> None:
    collectives, region = ctx.collectives(), _regions(graph, ctx)
    firsts: dict[object, Collective] = {}
    for each in filter(_is_free, collectives):
        key = (_traits(each), each.inputs, each.splits, region[each.node])
        first = firsts.setdefault(key, each)
        if first is each:
            continue
        if each.op is None and not _is_free_to_keep(_result(first), each):
            reason = "it repeats an earlier one, whose result would have to stay in memory"
            left[each.node], firsts[key] = (each, reason), each
            continue
        ctx.replace(each, _copy(_result(first), ctx))
        left.pop(first.node, None), left.pop(each.node)
        ctx.count("duplicates")


def _result(collective: Collective) -> Node:
    return collective.parts[0].result


def _is_free_to_keep(result: Node, repeat: Collective) -> bool:
    """Whether nothing new takes memory between the last use of `result` and that of the repeat."""
    aliases, last = [result], result
    for alias in aliases:
        aliases += [user for user in alias.users if _is_alias(user)]
        last = max(last, *alias.users) if alias.users else last
    while last < repeat.wait and (last := last.next) is not repeat.wait:
        if last is not repeat.node and not _is_alias(last) and torch.is_tensor(_value(last)):
            return False
    return True


def _is_alias(node: Node) -> bool:
    return _is_view(node) or getattr(node.target, "is_view", False) or node.target is getitem


def _drop_lone(ctx: PassContext, left: Left) -> None:
    for each in (each for each in ctx.collectives() if each.group_size == 1):
        ctx.replace(each, [_reshaped(_copy(p.input, ctx), p.result, ctx) for p in each.parts])
        left.pop(each.node, None)
        ctx.count("on one rank")


def _copy(node: Node, ctx: PassContext) -> Node:
    return ctx.call(aten.clone.default, node, memory_format=torch.contiguous_format)


def _value(node: Node) -> Any:
    return node.meta.get("val")


def _same_shape(first: Node, second: Node) -> bool:
    one, other = tuple(_value(first).shape), tuple(_value(second).shape)
    return len(one) == len(other) and statically_known_true(sym_eq(one, other))


def _is_addition(node: Node) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    return all(
        torch.is_tensor(_value(term))
        and _value(term).dtype == _value(node).dtype
        and _same_shape(term, node)
        for term in (node, *node.all_input_nodes)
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


def _merge_sums(graph: Graph, ctx: PassContext, left: Left) -> None:
    collectives, region = ctx.collectives(), _regions(graph, ctx)
    total = _sums(graph, region)
    terms: dict[Node, dict[object, list[Collective]]] = defaultdict(lambda: defaultdict(list))
    for each in (each for each in collectives if _is_free(each) and _is_linear(each)):
        if (result := each.results[0]) in total and region[each.node] == region[result]:
            terms[total[result]][_traits(each)].append(each)
    for root, classes in terms.items():
        for members in (members for members in classes.values() if len(members) > 1):
            path = _path(members, root)
            if members[0].kind == "reduce_scatter" and any(n.target in _PERMUTES for n in path):
                left |= {m.node: (m, "its sum permutes the scattered results") for m in members}
                continue
            root = _merge(members, path, ctx)
            for member in members:
                left.pop(member.node, None)
            ctx.count("merged", len(members) - 1)


def _path(members: Sequence[Collective], root: Node) -> list[Node]:
    """The views and additions between the members and their sum, each after its inputs."""
    backwards = {root: None}
    for member in members:
        stretch = [_result(member)]
        while (user := next(iter(stretch[-1].users))) not in backwards:
            stretch.append(user)
        backwards.update(dict.fromkeys(reversed(stretch[1:])))
    return list(reversed(backwards))


def _merge(members: Sequence[Collective], path: Sequence[Node], ctx: PassContext) -> Node:
    """Rewrites the sum at the end of `path`, and returns the new one."""
    last, scatter = members[-1], members[-1].kind == "reduce_scatter"
    terms = {_result(member): member.input for member in members}
    if scatter:  # Before the scatter, the views do not fit. Only the order of elements matters.
        terms = {result: _reshaped(term, last.input, ctx) for result, term in terms.items()}
    total = ctx.emit(last.kind, _partial_sum(path, terms, ctx, views=not scatter), like=last)
    if scatter:
        total = _partial_sum(path, {_result(last): total}, ctx)
    merged = {*path, *terms}
    addends = (term for node in path if not _is_view(node) for term in node.all_input_nodes)
    if others := {term: term for term in addends if term not in merged}:
        total = ctx.call(aten.add.Tensor, _partial_sum(path, others, ctx), total)
    total = _laid_out(total, path[-1], ctx)
    ctx.replace(path[-1], total)
    return total


def _partial_sum(
    path: Sequence[Node], terms: dict[Node, Node], ctx: PassContext, views: bool = True
) -> Node:
    """Builds the sum again with only these terms, each replaced by its value in `terms`."""
    new = dict(terms)
    for node in path:
        parts = [new[each] for each in node.all_input_nodes if each in new]
        if len(parts) == 2:
            new[node] = ctx.call(aten.add.Tensor, *parts)
        elif parts and views and _is_view(node):
            # A term may be laid out differently from its sum, and only `reshape` takes any layout.
            viewing = node.target in (aten.view.default, aten._unsafe_view.default)
            target: Any = aten.reshape.default if viewing else node.target
            new[node] = ctx.call(target, parts[0], *node.args[1:])
        elif parts:
            new[node] = parts[0]
    return new[path[-1]]


def _laid_out(node: Node, like: Node, ctx: PassContext) -> Node:
    """`node` with the memory layout of `like`, on which ops such as `as_strided` depend."""
    if (order := _value(like).dim_order()) == _value(node).dim_order():
        return node
    back = [order.index(dim) for dim in range(len(order))]
    return ctx.call(lambda x: x.permute(order).contiguous().permute(back), node)


def _reshaped(node: Node, like: Node, ctx: PassContext) -> Node:
    return (
        node if _same_shape(node, like) else ctx.call(aten.reshape.default, node, ctx.sizes(like))
    )
