"""Writes what happens to a graph to a dump folder and to TORCH_TRACE. Never stops a job."""

import contextlib
import hashlib
import inspect
import itertools
import json
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from comms.job import state
from comms.job.job import Attachment, Job
from comms.job.run_name import RunName, proposal, write_whole
from comms.text import warn_once
from disthooks import pipeline
from disthooks.compat import tracing
from disthooks.context import PassContext
from disthooks.dump.reader import FORMAT, RECORD, TRAFFIC
from disthooks.graph import order, serialize, values
from disthooks.graph.collectives import find_collectives, memberships, source_of
from disthooks.graph.text import graph_text, target_name
from disthooks.pipeline import Step
from disthooks.plan.lineage import Planned

_full: set[Path] = set()  # folders that could not be written to
_HEAVY = re.compile(r"mm\b|matmul|linear|convolution|attention|embedding|index_put")


class Recorder:
    """Writes one graph's dump. The record is written again after each step, to outlast a crash."""

    def __init__(
        self, root: Path | None, steps: Sequence[Step], graph_id: int, phase: str, recompile: bool
    ) -> None:
        self._root, self._folder = root, None
        self._record = _header(steps, graph_id, phase)
        self._record["recompile"] = recompile
        if root and root not in _full:
            with self._writing():
                self._folder = _new_folder(_run_folder(root), graph_id, phase)

    def step(
        self,
        name: str,
        stage: str,
        graph: Graph,
        plan: dict[str, list[Planned]],
        seconds: float,
        ctx: PassContext | None,
    ) -> None:
        work = [
            node
            for node in graph.nodes
            if _HEAVY.search(target_name(node.target)) and node.op == "call_function"
        ]
        done = dict(
            zip(
                graph.nodes,
                itertools.accumulate(map(set(work).__contains__, graph.nodes)),
                strict=True,
            )
        )
        collectives = [
            {
                "circle": rank_set,
                "entry": entry.to_json(),
                "text": entry.describe().replace("None", "?"),
                "bytes": carrier._wire_bytes if carrier else 0,
                # How many heavy ops run before its start, and before its wait.
                "span": [done[carrier.node], done[carrier.wait]] if carrier else None,
            }
            for rank_set, planned in plan.items()
            for entry, carrier in planned
        ]
        self._add(
            name,
            stage,
            graph,
            {
                "seconds": seconds,
                "collectives": collectives,
                "work": [node.name for node in work],
                "counts": dict(ctx._counts) if ctx else {},
                "skipped": [skip._asdict() for skip in ctx._skipped]
                if ctx
                else _unknown(graph, name),
            },
        )

    def finish(self, graph: Graph, seconds: float) -> None:
        self._record["complete"] = True
        last = self._record["steps"][-1]
        # Dumps spell this step "seal".
        self._add("seal", "post", graph, {**last, "seconds": seconds, "counts": {}, "skipped": []})
        self._trace("record", "json", json.dumps(self._record))

    def fail(self, name: str, message: str) -> None:
        self._record["failure"] = {"pass": name, "message": message}
        self._write(RECORD, json.dumps(self._record))

    def save_graph(self, stage: str, graph: Graph) -> None:
        if self._folder:
            self._write(f"{stage}.graph.json", json.dumps(serialize.to_json(values.states(graph))))

    def _add(self, name: str, stage: str, graph: Graph, details: dict[str, Any]) -> None:
        steps, text = self._record["steps"], graph_text(graph)
        label = f"{len(steps):02}_{re.sub(r'[^0-9A-Za-z_-]', '_', name)[:60]}"
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        steps.append(
            {**details, "name": name, "stage": stage, "file": f"{label}.txt", "digest": digest}
        )
        self._write(f"{label}.txt", text)
        self._write(RECORD, json.dumps(self._record))
        self._trace(label, "string", text)

    def _trace(self, label: str, encoding: str, text: str) -> None:
        tracing.torch_trace(f"disthooks_{self._record['phase']}_{label}", encoding, lambda: text)

    def _write(self, name: str, text: str) -> None:
        if self._folder:
            with self._writing():
                write_whole(self._folder / name, text)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            assert self._root
            _full.add(self._root)
            self._folder = None
            warn_once(f"no more dumps go to {self._root}, and the job goes on: {error.strerror}")


def write_reproducer(
    root: Path | None,
    step: Step,
    graph_id: int,
    phase: str,
    before: dict[Node, values.State],
    message: str,
) -> str | None:
    """The graph as a failing pass found it. Returns the folder, quoted for a shell."""
    try:
        if root and root not in _full:
            folder = _new_folder(_run_folder(root) / "reproducers", graph_id, phase)
        else:
            folder = Path(tempfile.mkdtemp(prefix="disthooks-reproducer-"))
        record = _header([step], graph_id, phase) | {
            "failure": {"pass": step.name, "message": message}
        }
        (folder / f"{step.stage}.graph.json").write_text(json.dumps(serialize.to_json(before)))
        (folder / RECORD).write_text(json.dumps(record))
    except OSError:
        return None
    return shlex.quote(str(folder))


def _header(steps: Sequence[Step], graph_id: int, phase: str) -> dict[str, Any]:
    current = state.attach()
    return {
        "format": FORMAT,
        "torch": torch.__version__,
        "rank": current.rank if current else 0,
        "world_size": current.size if current else 1,
        "groups": memberships(),
        "group_names": current.reporter.group_names if current else {},
        "graph": graph_id,
        "phase": phase,
        "recompile": False,
        "pipeline": pipeline.to_text(steps),
        "passes": [_how_to_import(step) for step in steps],
        "steps": [],
        "complete": False,
    }


def _how_to_import(step: Step) -> dict[str, Any]:
    owner = step.hook if inspect.isroutine(step.hook) else type(step.hook)
    module = sys.modules.get(owner.__module__)
    file = None if step.built_in else getattr(module, "__file__", None)
    text, folder = str(step), None
    if file:
        depth = owner.__module__.count(".") + (Path(file).name == "__init__.py")
        folder = str(Path(file).absolute().parents[depth])
        text = re.sub(r"^__(mp_)?main__(?=\.)", Path(file).stem, text)
    return {"name": step.name, "stage": step.stage, "text": text, "folder": folder}


def _unknown(graph: Graph, step: str) -> list[dict[str, str]]:
    """Communication that is no `Collective`, and so is neither rewritten nor checked."""
    if step != "input":
        return []
    known = {node for each in find_collectives(graph) for node in (each.node, each.wait)}
    return [
        {
            "what": target_name(node.target),
            "reason": "the passes do not know this op",
            "source": source_of(node),
        }
        for node in graph.nodes
        if node not in known
        and order.communicates(node)
        and order.has_effect(node)
        and "wait" not in node.name
    ]


def _run_folder(root: Path) -> Path:
    job = state.attach()
    return job.attachment(_Run).folder(root) if job else root / "rank0" / proposal()


class _Run(Attachment):
    """This rank's folders for the job, in which it keeps the count of its bytes up to date."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._written: dict[Path, str] = {}  # by folder

    def folder(self, root: Path) -> Path:
        folder = root / f"rank{self.job.rank}" / self.job.attachment(RunName).name
        self._written.setdefault(folder.absolute(), "")
        return folder

    def tick(self) -> None:
        text = json.dumps({"host": sorted(self.job.ranks_here), **self.job.traffic()._asdict()})
        for folder, written in list(self._written.items()):
            if written != text:
                with contextlib.suppress(OSError):  # The recorder has warned.
                    write_whole(folder / TRAFFIC, text)
                    self._written[folder] = text

    close = tick


def _new_folder(parent: Path, graph_id: int, phase: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count():
        folder = parent / f"{graph_id:03}_{phase}{f'_{attempt}' if attempt else ''}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
