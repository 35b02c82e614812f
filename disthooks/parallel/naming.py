"""The names of data_parallel's parameters: in the model, between ranks, and in a graph."""

import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from comms.job import state
from comms.job.job import Attachment, Job


class Listing(NamedTuple):
    shape: Sequence[int]
    names: Sequence[str]  # A tied parameter has several.


Catalog = dict[str, Listing]  # a model's parameters, each by its first name


class Reached(NamedTuple):
    """A parameter among a graph's arguments."""

    catalog: Catalog
    name: str
    source: str  # Dynamo's expression for it, like `L['self']._parameters['weight']`


class _ModelNumbers(Attachment):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.counts: Counter[str] = Counter()  # by group
        self.numbers = weakref.WeakKeyDictionary[nn.Module, dict[str, int]]()


def suffix_of(model: nn.Module, group: str) -> str:
    """What follows a model's names between ranks, to tell it from the group's other models.

    `data_parallel` communicates, so all ranks of a group number their models in the same order.
    """
    known = state.current().attachment(_ModelNumbers)
    if group not in (numbers := known.numbers.setdefault(model, {})):
        numbers[group] = known.counts[group] = known.counts[group] + 1
    return f" of model {numbers[group]}" if numbers[group] > 1 else ""


def all_names(model: nn.Module) -> dict[int, list[str]]:
    """The names of each parameter, by its id."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return names


def names_in_graph(parameters: Sequence[Reached]) -> list[tuple[str, tuple[str, ...]]]:
    """For each parameter: its name in the graph, and every full name that it may stand for.

    Identical blocks share a graph, so in such a graph the name is relative to the block.
    """
    paths = [
        ".".join(re.findall(r"\._(?:modules|parameters)\['([^']*)'\]", each.source)) or each.name
        for each in parameters
    ]
    blocks, named = _identical_blocks(parameters, paths), []
    for (catalog, name, _), within in zip(parameters, paths, strict=True):
        alike = [block + within for block in blocks] or [name]
        aliases = tuple(alias for each in alike for alias in catalog[each].names)
        named.append((within if blocks else name, aliases))
    return named


def _identical_blocks(parameters: Sequence[Reached], paths: Sequence[str]) -> list[str]:
    """The prefixes of the modules that have such parameters under these paths, if several do."""
    blocks: set[str] | None = None
    for (catalog, own, _), within in zip(parameters, paths, strict=True):
        prefixes = {
            name.removesuffix(within)
            for name, other in catalog.items()
            if f".{name}".endswith(f".{within}") and other.shape == catalog[own].shape
        }
        if len(blocks := prefixes if blocks is None else blocks & prefixes) < 2:
            return []
    return sorted(blocks or ())
