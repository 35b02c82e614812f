"""`disthooks report`: what each pass did."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from disthooks.dump import cutting
from disthooks.dump.diff import StepKey, conclusion, key_of, step_keys
from disthooks.dump.layout import printable, size_text, table
from disthooks.dump.reader import Dump, GraphDump
from disthooks.dump.records import fits
from disthooks.dump.shared import name_ranks
from disthooks.errors import HIDDEN_COLLECTIVES

HEADINGS = ("pass", "collectives", "payload", "compile time", "did")
NO_COLLECTIVES = f"No graph has a collective. {HIDDEN_COLLECTIVES}"


@dataclass
class _Effect:
    collectives: list[int] = field(default_factory=lambda: [0, 0])  # before and after
    nbytes: list[int] = field(default_factory=lambda: [0, 0])
    seconds: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)


def carried(step: dict[str, Any]) -> list[dict[str, Any]]:
    """The step's collectives, less the gaps that dropped ones left."""
    return [each for each in step["collectives"] if each["span"]]


def fold(dump: Dump) -> list[tuple[list[int], list[GraphDump]]]:
    """Ranks on which the passes did the same, with the graphs of the first of them."""
    alike: dict[str, list[int]] = defaultdict(list)
    for rank, graphs in dump.ranks.items():
        steps = (step for graph in graphs for step in graph.steps if step["collectives"])
        key = [(s["name"], [(c["text"], c["bytes"]) for c in s["collectives"]]) for s in steps]
        alike[repr(key)].append(rank)
    return [(ranks, dump.ranks[ranks[0]]) for ranks in alike.values()]


def effects(graphs: Sequence[GraphDump]) -> list[tuple[str, ...]]:
    """A row under `HEADINGS` for each pass, summed over the graphs."""
    totals: dict[StepKey, _Effect] = {key: _Effect() for key in step_keys(graphs)}
    for graph in graphs:
        for before, after in itertools.pairwise(graph.steps):
            effect = totals[key_of(after)]
            for side, step in enumerate((before, after)):
                effect.collectives[side] += len(carried(step))
                effect.nbytes[side] += sum(each["bytes"] or 0 for each in step["collectives"])
            effect.seconds += after["seconds"]
            effect.counts.update({k: n for k, n in after["counts"].items() if fits(n, int)})
    return [
        (
            name,
            _change(*map(str, effect.collectives)),
            _change(*map(size_text, effect.nbytes)),
            f"{effect.seconds * 1e3:.0f} ms" if effect.seconds else "",
            ", ".join(f"{n} {what}" for what, n in effect.counts.items()),
        )
        for (_, name), effect in totals.items()
        if name != "input"
    ]


def _change(before: str, after: str) -> str:
    return after if before == after else f"{before} -> {after}"


def rewritten(graphs: Sequence[GraphDump]) -> list[tuple[str, ...]]:
    rows = Counter(
        (each["text"], str(entry.get("source", "")), ", ".join(map(str, entry["changed_by"])))
        for graph in graphs
        for each in carried(graph.steps[-1])
        if isinstance((entry := each["entry"]).get("changed_by"), list)
    )
    return [(f"{count} x", *row) for row, count in rows.items()]


def left_alone(graphs: Sequence[GraphDump]) -> list[tuple[str, ...]]:
    rows = Counter(
        (step["name"], skip["what"], skip["source"], skip["reason"])
        for graph in graphs
        for step in graph.steps
        for skip in step["skipped"]
    )
    return [(f"{count} x", *row) for row, count in rows.items()]


def exposed(graphs: Sequence[GraphDump]) -> list[tuple[str, ...]]:
    """The collectives beside which no matmul runs, where a pass could change that."""
    rows: Counter[tuple[str, ...]] = Counter()
    for graph in (graph for graph in graphs if graph.steps[-1]["work"]):
        passes = re.split("[,:]", graph.record["pipeline"])
        for each in carried(graph.steps[-1]):
            entry, (start, wait) = each["entry"], each["span"]
            kind, op, names = map(entry.get, ("kind", "op", "names"))
            advice = cutting.advice(kind, op, names, each["bytes"] or 0, passes)
            if advice and start == wait:
                rows[each["text"], str(entry.get("source", "")), advice.strip()] += 1
    return [(f"{count} x", *row) for row, count in rows.items()]


def listings(graphs: Sequence[GraphDump]) -> list[tuple[str, list[tuple[str, ...]]]]:
    return [
        ("Rewritten", rewritten(graphs)),
        ("Left alone", left_alone(graphs)),
        ("Exposed, which costs time between hosts or GPUs", exposed(graphs)),
    ]


def between_hosts(dump: Dump) -> str:
    """What the run sent out of each host. A payload alone does not tell."""
    hosts = dict.fromkeys(tuple(traffic["host"]) for traffic in dump.traffic.values())
    rows = []
    for ranks in hosts:
        counts = [dump.traffic[rank] for rank in ranks if rank in dump.traffic]
        sent, carried = (
            sum(c["sent"] for c in counts),
            max((c["carried"] for c in counts), default=0),
        )
        if len(counts) < len(ranks):
            rows.append((name_ranks(ranks), "unknown", "not all of them left a count"))
        elif carried:
            share = f"{sent / carried:.2f} times the {size_text(carried)} of a rank's tensors"
            rows.append((name_ranks(ranks), size_text(sent), share))
    if rows:
        return f"Bytes that left each host while the job ran:\n{table(rows)}"
    return "No bytes left a host." if hosts else ""


def title(run: str, size: int) -> str:
    return f"Run {printable(run)}, {size} rank{'s' * (size > 1)}"


def render_report(dump: Dump) -> str:
    parts = []
    for ranks, graphs in fold(dump):
        pipelines = " and ".join(dict.fromkeys(repr(graph.record["pipeline"]) for graph in graphs))
        count = f"{len(graphs)} graph{'s' * (len(graphs) > 1)}"
        parts.append(
            f"{name_ranks(ranks)}: {count}, pipeline {pipelines}\n"
            f"{table([HEADINGS, *effects(graphs)])}"
        )
        final = [each for graph in graphs for each in carried(graph.steps[-1])]
        if symbolic := sum(each["bytes"] is None for each in final):
            parts[-1] += (
                f"\n  The payload leaves out {symbolic} collectives whose size is symbolic."
            )
        if not any(step["collectives"] for graph in graphs for step in graph.steps):
            parts.append(
                NO_COLLECTIVES if dump.world_size > 1 else "One rank has no one to talk to."
            )
        for heading, rows in listings(graphs):
            parts += [f"{heading}:\n{table(rows)}"] if rows else []
    return "\n\n".join(filter(None, [*parts, between_hosts(dump), conclusion(dump)[1]]))
