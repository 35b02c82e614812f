"""`disthooks replay`: runs passes again on dumped graphs, on a fake process group."""

import contextlib
import os
import sys
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path

from torch.fx import GraphModule

from comms.job import state
from disthooks import pipeline
from disthooks.compat import tracing
from disthooks.driver.runner import Runner, Settings
from disthooks.dump import limits
from disthooks.dump.reader import RECORD, Dump, GraphDump, open_dump, open_graph
from disthooks.dump.records import read_json
from disthooks.dump.report import render_report, title
from disthooks.errors import BadInput, PassError
from disthooks.graph import serialize
from disthooks.instruments import PrintGraphs
from disthooks.pipeline import Step


def replay(folder: Path, run: str | None, passes: str | None, keep: Path | None, show: bool) -> int:
    """`folder` holds a whole dump, one of its graphs, or a reproducer. Gives 1 if a pass fails."""
    sys.path.append(os.getcwd())
    source = _open(folder, run)
    graphs = [graph for own in source.ranks.values() for graph in own]
    with contextlib.nullcontext(keep) if keep else tempfile.TemporaryDirectory() as output:
        root = Path(output).absolute()
        instruments = (PrintGraphs(),) if show else ()
        for graph in graphs:
            try:
                _replay_one(graph, passes, Settings((), instruments, root, reproduce=False))
            except PassError as error:
                traceback.print_exception(error)
                return 1
            except BadInput:
                raise
            except Exception as error:  # No pass raised it, so the record or the graph is at fault.
                raise BadInput(f"cannot replay {graph.folder}: {error!r}") from error
        dump = open_dump(root)
        if len(graphs) == 1:  # The other ranks were not asked for.
            dump.notes.clear()
        dump.unreadable = source.unreadable
        print(f"{title(dump.run, dump.world_size)}\n\n{render_report(dump)}")
    return 0


def _open(folder: Path, run: str | None) -> Dump:
    if not (folder / RECORD).exists():
        return open_dump(folder, run)
    try:
        graph = open_graph(folder)
    except ValueError as error:
        raise BadInput(f"{folder / RECORD}: {error}") from error
    return Dump("", {graph.record["rank"]: [graph]})


def _replay_one(graph: GraphDump, passes: str | None, settings: Settings) -> None:
    record = graph.record
    with tracing.fake_world(record["rank"], record["world_size"], record["groups"]):
        state.current().reporter.group_names = record["group_names"]
        steps = _steps(graph, passes)
        # Inductor's own passes are not replayed, so start behind them unless a hook comes earlier.
        early = any(step.stage == "pre" for step in steps)
        module = _load(graph.folder, ("pre", "post") if early else ("post", "pre"))
        runner = Runner(
            replace(settings, steps=tuple(steps)), module.graph, record["phase"], replaying=record
        )
        runner.stage("pre")
        runner.stage("post")
        runner.finish()


def _steps(graph: GraphDump, passes: str | None) -> list[Step]:
    recorded = graph.record["passes"]
    try:
        if passes is not None:
            stages = {each["name"]: each["stage"] for each in recorded}
            named = [replace(s, stage=stages.get(s.name, s.stage)) for s in pipeline.parse(passes)]
            return pipeline.in_order(named)
        sys.path += [each["folder"] for each in recorded if each["folder"] not in (None, *sys.path)]
        return [
            replace(step, name=each["name"], stage=each["stage"])
            for each in recorded
            for step in pipeline.parse(each["text"])
        ]
    except (ValueError, TypeError, ImportError) as error:
        hint = (
            ""
            if passes
            else ". Name the hook with --passes. For that, it must be at the top level of a module"
        )
        raise BadInput(f"{error}{hint}") from error


def _load(folder: Path, stages: tuple[str, str]) -> GraphModule:
    for path in (folder / f"{stage}.graph.json" for stage in stages):
        if path.exists():
            try:
                nodes = read_json(path)
                limits.require_at_most(len(nodes), limits.LINES, "nodes")
                return serialize.from_json(nodes)
            except Exception as error:
                raise BadInput(f"{path} is damaged or too large: {error!r}") from error
    raise BadInput(f"{folder} holds no graph to replay")
