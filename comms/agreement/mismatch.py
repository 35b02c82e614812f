"""Turns the ranks' recent collectives into the text of a RankMismatchError."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from comms.agreement.ledger import HISTORY, Ledger
from comms.agreement.plan import ABANDONED, BLOCK, GAPS, Entry, Pipeline, splits_fit
from comms.text import by_rank

DUMP_HINT = "Run with DISTHOOKS_DUMP=dumps, then `disthooks diff dumps`, to compare the graphs."
SKIP_ADVICE = (
    "An exception stopped a graph or a backward pass after it had begun to communicate. Ranks can "
    "go on from there only if all of them were stopped at the same collective."
)
_Planned = dict[int, tuple[Entry, Pipeline | None]]  # by rank: an entry and its pipeline


def report(ledger: Ledger) -> dict[str, Any]:
    """This rank's collectives since the last vote passed, as a table and indices into it."""
    end = ledger.head[0]
    lines = list(ledger.lines(max(ledger.verified, min(ledger.cursor, end) - HISTORY), end))
    table: dict[tuple[Any, ...], int] = {}
    stream = [
        table.setdefault((e, e.splits, e.source, e.changed_by, pipeline), len(table))
        for _, e, _, pipeline in lines
    ]
    return {
        "first": lines[0].position if lines else end,
        "table": [[row[0].to_json(), row[-1]] for row in table],
        "stream": stream,
    }


def explain(reports: dict[int, Any], titles: dict[str, str]) -> str | None:
    """The first collective at which the reports differ, if there is one."""
    streams: dict[int, _Planned] = {}
    for rank, data in reports.items():
        table = [
            (Entry.from_json(entry), made and Pipeline(*made)) for entry, made in data["table"]
        ]
        for position, index in enumerate(data["stream"], data["first"]):
            streams.setdefault(position, {})[rank] = table[index]
    for position, planned in sorted(streams.items()):
        entries = {rank: entry for rank, (entry, _) in planned.items()}
        alike = len({entry.value(entry.numel or 0) for entry in entries.values()}) == 1
        if alike and splits_fit({r: e.splits for r, e in entries.items()}, sorted(entries)):
            continue
        group = next((entry.group for entry in entries.values() if entry.group), "")
        title = f"ranks disagree on collective {position} of group {title_of(group, titles)}"
        rows = {rank: _row(*own, list(entries.values()), alike) for rank, own in planned.items()}
        rows |= {rank: "not there yet" for rank, data in reports.items() if _end(data) <= position}
        has_graphs = any(pipeline for _, pipeline in planned.values())
        return "\n".join([title, by_rank(rows), *_advice(planned), *[DUMP_HINT] * has_graphs])
    return None


def _end(report: dict[str, Any]) -> int:
    return int(report["first"] + len(report["stream"]))


def title_of(group: str, titles: dict[str, str]) -> str:
    return repr(titles.get(group, group))


def _row(
    entry: Entry, pipeline: Pipeline | None, everyone: Sequence[Entry], show_splits: bool
) -> str:
    """Describes an entry, with the finer points only where they differ between the ranks."""

    def differs(name: str) -> bool:
        return len({getattr(other, name) for other in everyone if other.kind not in GAPS}) > 1

    words = [entry.describe()]
    if entry.kind not in GAPS:
        if differs("route"):
            words.append(f"through {entry.route}")
        if differs("parts") and entry.parts:
            words.append(f"in parts of {_some([str(part) for part in entry.parts])}")
        if differs("widths") and entry.widths:
            words.append(f"in rows of {_some([str(width) for width in entry.widths])}")
        if differs("origins"):
            words.append(_origins(entry.origins))
        if differs("added_after") and entry.added_after:
            words.append(f"followed by {entry.added_after} added by a pass")
        if entry.names:
            own = [name for name in entry.names if any(name not in e.names for e in everyone)]
            words.append(f"of {_some(own or entry.names)}")
        if differs("notes") and entry.notes:
            words.append(f"({_some(entry.notes)})")
        if show_splits:
            half = len(entry.splits) // 2
            words.append(f"expects {list(entry.splits[:half])} sends {list(entry.splits[half:])}")
    common = set.intersection(*(set(other.changed_by) for other in everyone))
    # A pass that did the same on every rank explains nothing, if it is one whose work is known.
    _, regrouping, carrying = pipeline or Pipeline("")
    innocent = common & {*carrying, *(() if differs("origins") else regrouping)}
    passes = [name for name in entry.changed_by if name not in innocent]
    where = [entry.source, passes and f"changed by pass {', '.join(map(repr, passes))}"]
    return f"{' '.join(words)}  {', '.join(part for part in where if part)}".rstrip()


def _origins(origins: tuple[int, ...]) -> str:
    if not origins:
        return "(not in the program)"
    if origins == tuple(range(len(origins))):
        return f"(the program's next{f' {len(origins)}' if len(origins) > 1 else ''})"
    return f"(out of order: the program's next {_some([f'{at:+}' for at in origins])})"


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - 6} more" if len(items) > 6 else ""
    return ", ".join(items[:6]) + more


def _advice(planned: _Planned) -> list[str]:
    entries = [entry for entry, _ in planned.values()]
    if any(entry.kind == ABANDONED for entry in entries):
        return [SKIP_ADVICE]
    if any(entry.kind == BLOCK for entry in entries):
        return ["All ranks must run the same parts of a sharded model, and compile them alike."]
    models = {entry.notes for entry, pipeline in planned.values() if entry.notes and not pipeline}
    if len(models) > 1:
        return ["A rank runs another model. All must make and run their models in one order."]
    but_for_widths = {replace(entry, widths=()) for entry in entries}
    if len(but_for_widths) == 1 and len({entry.widths for entry in entries}) > 1:
        return ["A codec scales rows and columns, so give the tensor one shape on all ranks."]
    pipelines = {rank: pipeline and pipeline.text for rank, (_, pipeline) in planned.items()}
    gradients = any(entry.slots for entry in entries)
    if len(set(pipelines.values()) - ({None} if gradients else set())) > 1:
        rows = {r: "uncompiled" if text is None else repr(text) for r, text in pipelines.items()}
        return ["They run different pipelines; give every rank the same one:", by_rank(rows)]
    advice = []
    if gradients and len({frozenset(entry.names) for entry in entries}) > 1:
        advice.append("Under data_parallel, every rank must use the same parameters in a step.")
    pipeline = next(iter(planned.values()))[1]
    if pipeline and not gradients and (culprits := _culprits(entries, pipeline)):
        text = ",".join([pipeline.text, *(f"-{name}" for name in culprits)])
        advice.append(f"If the programs match but their graphs differ, use the pipeline {text}")
    return advice


def _culprits(entries: Sequence[Entry], pipeline: Pipeline) -> Sequence[str]:
    """The fewest passes to leave out, if that can cure the difference."""
    uses = Counter(name for entry in entries for name in entry.changed_by)
    hooked = uses.keys() - {*pipeline.regrouping, *pipeline.carrying}
    if hooked or len({(entry.op, entry.dtype) for entry in entries}) > 1:
        return []
    regrouped = len({(e.origins, e.names, e.notes, len(e.parts)) for e in entries}) > 1
    from_first = list(itertools.dropwhile(lambda name: not uses[name], pipeline.regrouping))
    if regrouped and from_first:
        # What one pass no longer joins, a later one would.
        same_collectives = len({frozenset(entry.origins) for entry in entries}) == 1
        return from_first[:1] if same_collectives else from_first
    return [name for name in pipeline.carrying if 0 < uses[name] < len(entries)]
