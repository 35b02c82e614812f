"""What a graph calls its parameters. Like blocks share a graph, so there a name is relative."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class Listing(NamedTuple):
    shape: Sequence[int]
    names: Sequence[str]  # A tied parameter has several.


Catalog = dict[str, Listing]  # a model's parameters, each by its first name


class Reached(NamedTuple):
    """A parameter among a graph's arguments."""

    catalog: Catalog
    name: str
    source: str  # Dynamo's way to it, like `L['self']._parameters['weight']`


def names_in_graph(parameters: Sequence[Reached]) -> list[tuple[str, tuple[str, ...]]]:
    """For each: its name in the graph, and every full name that it may stand for."""
    paths = [
        ".".join(re.findall(r"\._(?:modules|parameters)\['([^']*)'\]", each.source)) or each.name
        for each in parameters
    ]
    blocks, named = _like_blocks(parameters, paths), []
    for (catalog, name, _), within in zip(parameters, paths, strict=True):
        alike = [block + within for block in blocks] or [name]
        aliases = tuple(alias for each in alike for alias in catalog[each].names)
        named.append((within if blocks else name, aliases))
    return named


def _like_blocks(parameters: Sequence[Reached], paths: Sequence[str]) -> list[str]:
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
