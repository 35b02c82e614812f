"""`disthooks report --html`: one page, with no script and nothing to fetch."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from disthooks.dump import report
from disthooks.dump.diff import Finding, compare, step_keys
from disthooks.dump.layout import html_table, size_text
from disthooks.dump.lines import changed_lines
from disthooks.dump.reader import Dump, GraphDump
from disthooks.dump.shared import name_ranks

_MAX_COLUMNS = 8  # variants of one graph that are shown in full
_MAX_BARS = 200
_LABELS, _CHART, _ROW = 470, 680, 17  # pixels


def render_page(title: str, sections: Sequence[str]) -> str:
    head = [
        "<!doctype html><html lang=en><meta charset=utf-8><title>disthooks report</title>",
        f"<style>{Path(__file__).with_name('page.css').read_text()}</style>",
        f"<h1>disthooks report</h1><p class=faint>{escape(title)}",
    ]
    return "\n".join([*head, *sections])


def render_dump(dump: Dump) -> str:
    finding, words = compare(dump)
    graphs = [graph for own in dump.ranks.values() for graph in own]
    pipeline = " → ".join(f"<code>{escape(name)}</code>" for _, name in step_keys(graphs))
    parts = [
        "<h2>What the passes did</h2>",
        f"<p class=pipeline>{pipeline}",
        f"<pre class={'agree' if finding is Finding.AGREE else 'part'}>{escape(words)}</pre>",
        *(f"<p class=faint>{escape(note)}" for note in dump.notes),
        _columns([(ranks, _summary(own)) for ranks, own in report.fold(dump)]),
    ]
    if traffic := report.between_hosts(dump):
        parts.append(f"<pre>{escape(traffic)}</pre>")
    for row in itertools.zip_longest(*dump.ranks.values()):
        alike: dict[tuple[str, ...], list[tuple[int, GraphDump]]] = defaultdict(list)
        for rank, graph in zip(dump.ranks, row, strict=True):
            if graph:
                alike[tuple(step["digest"] for step in graph.steps)].append((rank, graph))
        variants = [([rank for rank, _ in same], same[0][1]) for same in alike.values()]
        parts.append(f"<h2>{escape(variants[0][1].title.capitalize())}</h2>")
        parts.append(_columns([(ranks, _graph(graph)) for ranks, graph in variants[:_MAX_COLUMNS]]))
        if hidden := [rank for ranks, _ in variants[_MAX_COLUMNS:] for rank in ranks]:
            parts.append(f"<p class=faint>Not shown, and different again: {name_ranks(hidden)}")
    return "\n".join(parts)


def _columns(columns: Sequence[tuple[list[int], str]]) -> str:
    sections = (f"<section><h3>{name_ranks(ranks)}</h3>{body}</section>" for ranks, body in columns)
    return f"<div class=ranks>{''.join(sections)}</div>"


def _summary(graphs: Sequence[GraphDump]) -> str:
    html = html_table(report.effects(graphs), report.HEADINGS)
    for title, rows in report.listings(graphs):
        html += (
            f"<details><summary>{title} ({len(rows)})</summary>{html_table(rows)}</details>"
            if rows
            else ""
        )
    return html


def _graph(graph: GraphDump) -> str:
    parts, files = [_timeline(graph.steps[-1])], set()
    before: list[str] | None = None
    for step in graph.steps:
        name = escape(step["name"])
        try:
            if step["file"] in files:
                raise ValueError("it belongs to an earlier step")
            after = graph.lines(step)
        except ValueError as error:
            note = escape(f"left out {step['file']}: {error}")
            parts.append(f"<div class=faint>{name}: {note}</div>")
            before = None
        else:
            parts.append(_step(name, before, after))
            before = after
        files.add(step["file"])
    if graph.failure:
        parts.append(f"<pre class=part>{escape(graph.failure)}</pre>")
    return "".join(parts)


def _step(name: str, before: list[str] | None, after: list[str]) -> str:
    """What the step changed. Without the graph before it, the whole graph."""
    if before == after:
        return f"<div class=faint>{name}: no change</div>"
    if before is None:
        shown = list(map(escape, after))
    else:
        lines, tags = list(changed_lines(before, after)), {"+": "ins", "-": "del"}
        added, removed = (sum(line[0] == sign for line in lines) for sign in "+-")
        name += f": +{added} &minus;{removed}"
        shown = [f"<{(tag := tags.get(line[0], 'span'))}>{escape(line)}</{tag}>" for line in lines]
    body = "\n".join(shown)
    return f"<details><summary>{name}</summary><pre>{body}</pre></details>"


def _timeline(step: dict[str, Any]) -> str:
    """Each collective from its start to its wait, under the heavy ops in the order they run."""
    collectives = report.carried(step)
    if not collectives:
        return "<p class=faint>No collectives."
    unit = (_CHART - 4) / max(len(step["work"]), 1)

    def bar(row: int, start: float, width: float, style: str, title: str) -> str:
        return (
            f"<rect class={style} x={_LABELS + start:.1f} y={row * _ROW + 3} width={width:.1f} "
            f"height={_ROW - 5}><title>{escape(title)}</title></rect>"
        )

    shapes = [f"<text y={_ROW - 4}>matmuls and other heavy ops, in order</text>"]
    shapes += [bar(0, i * unit, unit * 0.8, "work", name) for i, name in enumerate(step["work"])]
    for row, collective in enumerate(collectives[:_MAX_BARS], 1):
        start, wait = collective["span"]
        size = "" if collective["bytes"] is None else f", {size_text(collective['bytes'])}"
        shapes.append(f"<text y={(row + 1) * _ROW - 4}>{escape(collective['text'])}{size}</text>")
        style = "wire" if wait > start else "exposed"
        shapes.append(
            bar(
                row,
                start * unit,
                max((wait - start) * unit, 4),
                style,
                f"hides behind {wait - start} ops",
            )
        )
    width, height = _LABELS + _CHART, (min(len(collectives), _MAX_BARS) + 1) * _ROW
    more = (
        f" The first {_MAX_BARS} of {len(collectives)} are shown."
        if len(collectives) > _MAX_BARS
        else ""
    )
    return (
        f"<svg viewBox='0 0 {width} {height}' width={width} role=img>{''.join(shapes)}</svg>"
        f"<p class=faint>Orange: in flight, from start to wait. Red: no work hides it.{more}"
    )
