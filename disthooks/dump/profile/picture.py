"""The profile's part of the HTML report."""

from collections.abc import Sequence
from html import escape

from disthooks.dump.layout import html_table
from disthooks.dump.profile.answer import HEADINGS, Answer, time_text
from disthooks.dump.profile.codec_errors import ERROR_HEADINGS, codec_errors
from disthooks.dump.profile.costs import Cost, total

_ROWS = 12
_LABELS, _CHART, _ROW = 520, 660, 30  # pixels
_WIDTH = _LABELS + _CHART + 20  # with room for the last label
_CAUSES = ("late", "wire", "codec")


def render(answer: Answer) -> str:
    parts = ["<h2>What the job reported</h2>"] * bool(answer.findings)
    for is_fault, text in answer.findings:
        parts.append(f"<pre class='finding{' part' * is_fault}'>{escape(text)}</pre>")
    parts += ["<h2>Where the time went</h2>", *(f"<p>{escape(line)}" for line in answer.opening())]
    if advice := [f"<li>{escape(each)}" for each in answer.advice()]:
        parts.append(f"<h3>To try</h3><ul>{''.join(advice)}</ul>")
    if answer.places:
        parts += [
            "<h3>Time blocked in a step, by collective and rank</h3>",
            _ranks_by_place(answer),
        ]
    for title, rows, headings in (
        ("All collectives", answer.rows(), HEADINGS),
        ("The codec's errors", codec_errors(answer.profile), ERROR_HEADINGS),
    ):
        if rows:
            summary = f"<summary>{title} ({len(rows)})</summary>"
            parts.append(f"<details>{summary}{html_table(rows, headings)}</details>")
    return "\n".join([*parts, *(f"<p class=faint>{escape(note)}" for note in answer.notes())])


def _ranks_by_place(answer: Answer) -> str:
    ranks = answer.costs
    rows = [("all collectives", "", [total(own.places.values()) for own in ranks.values()])]
    for place in list(answer.places)[:_ROWS]:
        rows.append(
            (place.what, place.where, [o.places.get(place, Cost()) for o in ranks.values()])
        )
    width, longest = _CHART / len(ranks), max(cost.blocked for cost in rows[0][2]) or 1
    shapes = []
    for column, rank in enumerate(ranks):
        if rank in answer.late or (
            (not answer.late or width > 60) and column % -(-40 // int(width + 1)) == 0
        ):
            text = f"rank {rank}" if width > 60 else str(rank)
            style = "class=culprit " * (rank in answer.late)
            shapes.append(f"<text {style}x={_LABELS + column * width:.1f} y=14>{text}</text>")
    for row, (what, where, costs) in enumerate(rows):
        top = 22 + row * (_ROW + 4)
        shapes.append(f"<text y={top + 12}>{escape(what[:66])}</text>")
        shapes.append(f"<text class=faint y={top + 26}>{escape(where[:66])}</text>")
        for column, (rank, cost) in enumerate(zip(ranks, costs, strict=True)):
            shapes.append(_cell(rank, cost, (_LABELS + column * width, top, width), longest))
    size = f"0 0 {_WIDTH} {22 + len(rows) * (_ROW + 4)}"
    key = "<b class=late>&#9632;</b> waiting for a late peer, <b class=wire>&#9632;</b> the wire, "
    return (
        f"<svg viewBox='{size}' width={_WIDTH} role=img>{''.join(shapes)}</svg>"
        f"<p>{key}<b class=codec>&#9632;</b> the codec. A full cell is {time_text(longest)}. "
        "A late rank has the emptiest column."
    )


def _cell(rank: int, cost: Cost, box: Sequence[float], longest: float) -> str:
    """Filled from the bottom."""
    left, top, width = box
    across, floor = f"x={left:.1f} width={width * 0.94:.1f}", top + _ROW
    times = [getattr(cost, cause) for cause in _CAUSES]
    shapes = [f"<rect class=cell {across} y={top} height={_ROW}></rect>"]
    for cause, time in zip(_CAUSES[::-1], times[::-1], strict=True):
        floor -= (height := _ROW * time / longest)
        shapes.append(f"<rect class={cause} {across} y={floor:.1f} height={height:.1f}></rect>")
    if width > 90:
        shapes.append(f"<text x={left + 5:.1f} y={top + 19}>{time_text(cost.blocked)}</text>")
    words = ", ".join(f"{c} {time_text(t)}" for c, t in zip(_CAUSES, times, strict=True))
    return f"<g><title>rank {rank}: {words}</title>{''.join(shapes)}</g>"
