"""Observers of the passes. While any is in use, the compile cache is bypassed."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TextIO

from torch.fx import Graph

from disthooks.context import Skip
from disthooks.errors import unknown
from disthooks.graph.text import graph_text

__all__ = ["Bisect", "Instrument", "PassInfo", "PrintGraphs", "Statistics"]


@dataclass(frozen=True)
class PassInfo:
    """Which pass is running, and on what. The last four are filled in once it has run."""

    name: str
    stage: str
    phase: str
    graph_id: int
    rank: int
    index: int  # in the pipeline, from 0
    seconds: float = 0.0
    counts: Mapping[str, int] = field(default_factory=dict)
    skipped: tuple[Skip, ...] = ()
    error: Exception | None = None


class Instrument:
    """Override any of these. A plain function `(graph, info, is_before)` is an instrument too."""

    def should_run(self, graph: Graph, info: PassInfo) -> bool:
        """Return False to skip the pass."""
        return True

    def before(self, graph: Graph, info: PassInfo) -> None:
        """Called before the pass."""

    def after(self, graph: Graph, info: PassInfo) -> None:
        """Called after a pass that succeeded."""

    def failed(self, graph: Graph, info: PassInfo) -> None:
        """Called after a pass that failed, with the graph as it left it."""


class PrintGraphs(Instrument):
    """Prints graphs `when` is "before" a pass, "after" it, "both", or on a "change"."""

    def __init__(
        self,
        when: str = "change",
        *,
        passes: Collection[str] | None = None,
        ranks: Collection[int] | None = None,
        file: TextIO | None = None,
    ) -> None:
        if when not in (moments := ("before", "after", "both", "change")):
            raise unknown("moment", when, moments)
        self._passes = [passes] if isinstance(passes, str) else passes
        self._when, self._ranks, self._file = when, ranks, file
        self._earlier = ""

    def before(self, graph: Graph, info: PassInfo) -> None:
        if self._wanted(info) and self._when != "after":
            self._earlier = graph_text(graph)
            if self._when != "change":
                self._print("before", info, self._earlier)

    def after(self, graph: Graph, info: PassInfo) -> None:
        if self._wanted(info) and self._when != "before":
            text = graph_text(graph)
            if self._when != "change" or text != self._earlier:
                self._print("after", info, text)

    def _wanted(self, info: PassInfo) -> bool:
        return (self._passes is None or info.name in self._passes) and (
            self._ranks is None or info.rank in self._ranks
        )

    def _print(self, moment: str, info: PassInfo, text: str) -> None:
        title = f"# {moment} {info.name}: rank {info.rank}, graph {info.graph_id} ({info.phase})"
        file = self._file or sys.stdout
        file.write(f"{title}\n{text}\n")  # In one piece, as ranks share a terminal.
        file.flush()


class Statistics(Instrument):
    """Adds up each pass's `seconds` and `counts` over all graphs. Print it for a table."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)

    def after(self, graph: Graph, info: PassInfo) -> None:
        self.seconds[info.name] += info.seconds
        self.counts[info.name].update(info.counts)

    def __str__(self) -> str:
        width = max(map(len, self.seconds), default=0)
        return "\n".join(
            f"{name:<{width}}  {seconds * 1e3:8.1f} ms  "
            + ", ".join(f"{n} {what}" for what, n in self.counts[name].items())
            for name, seconds in self.seconds.items()
        )


class Bisect(Instrument):
    """Runs only the first `limit` passes, on every graph alike, so that ranks stay in step."""

    def __init__(self, limit: int) -> None:
        if limit < 0:
            raise ValueError(f"the limit must be zero or more, not {limit}")
        self._limit = limit

    def should_run(self, graph: Graph, info: PassInfo) -> bool:
        return info.index < self._limit


_METHODS = ("should_run", "before", "after", "failed")


class _Adapted(Instrument):
    def __init__(self, original: Any) -> None:
        self._original = original
        methods: dict[str, Callable[..., Any]] = {
            name: getattr(original, name) for name in _METHODS if hasattr(original, name)
        }
        if isinstance(original, type) or not (methods or callable(original)):
            raise TypeError(
                f"an instrument is a function (graph, info, is_before), or an object with any of "
                f"{', '.join(_METHODS)}; not {original!r}"
            )
        vars(self).update(
            methods
            or {
                "before": lambda graph, info: original(graph, info, True),
                "after": lambda graph, info: original(graph, info, False),
            }
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Adapted) and self._original is other._original

    def __hash__(self) -> int:
        return id(self._original)


def _adapt(instrument: Any) -> Instrument:
    return instrument if isinstance(instrument, Instrument) else _Adapted(instrument)
