"""Finds the row-wise work around collectives that `chunk` runs piece by piece."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from disthooks.passes.cuts import Cut, padded, regrouped, trimmed
from disthooks.passes.rows import (
    MATMULS,
    Recipe,
    RowNumbers,
    Rows,
    Shared,
    has_several_results,
    recipe_for,
    same,
    shape_of,
    token_dims,
    zero_padding,
)

aten = torch.ops.aten


class Step(NamedTuple):
    """How the pieces of one node are computed."""

    recipe: Recipe
    cut: Cut
    input_cut: Cut  # of the recipe's `Rows`

    @property
    def inputs(self) -> list[Node]:
        operands: list[Rows | Shared] = self.recipe.operands
        return [each.node for each in operands]


class Region:
    """The nodes that run in pieces. Each keeps the first cut that reaches it."""

    def __init__(self, stretch: dict[Node, int], ends: dict[Node, Cut]) -> None:
        """`stretch` numbers the runs between fences. `ends` are the collectives' inputs."""
        self._stretch, self._ends = stretch, ends
        self.steps: dict[Node, Step] = {}
        self._feeding: set[Node] = set()  # the steps from which a matmul is reached
        self._fed: set[Node] = set()  # the steps that are reached from one

    def grow_from(self, result: Node, cut: Cut) -> bool:
        """Adds the work from a collective's result to matmuls and later collectives.

        Returns whether there is a matmul among it.
        """
        found: dict[Node, Step] = {}
        pending, feeding = [(result, cut)], set()
        while pending:
            source, cut = pending.pop()
            for node, step in _readers(source, cut):
                if self._stretch.get(node) != self._stretch[result] or node in found:
                    continue
                if node not in self.steps:
                    found[node] = step
                    pending.append((node, step.cut))
                elif node in self._feeding and self.steps[node].input_cut == cut:
                    feeding.add(source)
        useful = set(feeding)
        for node in sorted(found, reverse=True):
            if node in feeding or node.target in MATMULS:
                feeding.update([node, *found[node].recipe.row_inputs])
            if node in feeding or node in useful or self._ends.get(node) == found[node].cut:
                useful.update([node, *found[node].recipe.row_inputs])
        self._feeding |= feeding
        self._add({node: step for node, step in found.items() if node in useful})
        return result in feeding

    def grow_to(self, end: Node, cut: Cut, start: Node) -> bool:
        """Adds the work from matmuls to the input of the collective `start`, if there is any."""
        found: dict[Node, Step] = {}
        pending = [(end, cut)]
        while pending:
            node, cut = pending.pop()
            if node in found or self._stretch.get(node) != self._stretch[start]:
                continue
            step = self.steps.get(node) or _step(node, cut)
            if step and step.cut == cut:
                found[node] = step
                if node not in self._fed:
                    pending += [(each, step.input_cut) for each in step.recipe.row_inputs]
        for node in sorted(found):
            if node.target in MATMULS or not self._fed.isdisjoint(found[node].recipe.row_inputs):
                self._fed.add(node)
        self._add({node: step for node, step in found.items() if node in self._fed})
        return end in found and end in self._fed

    def _add(self, steps: dict[Node, Step]) -> None:
        self.steps |= steps
        for node, step in steps.items():  # Only its single results can be joined.
            for user in node.users if has_several_results(node) else ():
                if user not in self.steps and (picked := _step(user, step.cut)):
                    self.steps[user] = picked


def _step(node: Node, cut: Cut) -> Step | None:
    """How to compute the node's pieces under this cut."""
    if moved := regrouped(node):
        before, parts, blocks_before, blocks = moved
        is_even = parts == len(cut.segments) and all(same(n, cut.segments[0]) for n in cut.segments)
        lead = token_dims(node, cut.rows)
        if is_even and same(blocks, cut.blocks) and lead == len(shape_of(node)) - 1:
            return Step(_unchanged(before), cut, cut.with_blocks(blocks_before))
        return None
    if recipe := recipe_for(node, cut.rows):
        return Step(recipe, cut, cut)
    if not (same(cut.blocks, 1) and token_dims(node, cut.rows) == 1):
        return None
    if (source := padded(node)) and same(cut.padding, 0):
        rows, numbers = shape_of(source)[0], RowNumbers(source.meta["val"].device)
        recipe = Recipe(zero_padding, (Rows(source), numbers, rows), {})
        return Step(recipe, cut, cut.with_rows(rows))
    if (source := trimmed(node)) and same(shape_of(source)[0], sum(cut.segments)):
        return Step(_unchanged(source), cut, cut.with_rows(sum(cut.segments)))
    return None


def _unchanged(source: Node) -> Recipe:
    return Recipe(aten.alias.default, (Rows(source),), {})


def _readers(source: Node, cut: Cut) -> Iterator[tuple[Node, Step]]:
    """The nodes whose pieces can be computed from those of `source`."""
    for node, own_cut in _candidates(source, cut):
        step = _step(node, own_cut)
        if step and step.input_cut == cut and source in step.recipe.row_inputs:
            yield node, step


def _candidates(source: Node, cut: Cut) -> Iterable[tuple[Node, Cut]]:
    for user in source.users:
        yield user, cut.with_rows(shape_of(user)[0]) if padded(user) else cut
        for part in user.users if has_several_results(user) else ():
            if trimmed(part):
                yield part, cut.with_rows(shape_of(part)[0])
            for node in part.users:
                if moved := regrouped(node):
                    yield node, cut.with_blocks(moved[3])
