"""An immutable snapshot of a registry: what one `compile`, `install` or `export` runs."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.fx import Graph

from comms import compat
from comms.job import state
from comms.text import warn_once
from disthooks import pipeline
from disthooks.compat import caching, tracing
from disthooks.driver import joint, no_collectives
from disthooks.driver.cache_key import steps as keys
from disthooks.driver.routing import routing_for
from disthooks.driver.runner import Runner, Settings
from disthooks.graph.collectives import group_aliases, memberships
from disthooks.parallel import attach
from disthooks.parallel.replicated import gradients
from disthooks.parallel.sharded.directory import is_sharded
from disthooks.pipeline import Step

_RUNNER = "_disthooks_runner"  # on a graph, between its two stages


class Snapshot:
    """A registry's passes and settings as they were when it was used.

    It starts a `Runner` for each graph that Inductor hands it, and gives the cache its key.
    """

    def __init__(self, settings: Settings, capture_data_dependent: bool) -> None:
        self.settings = replace(settings, steps=(steps := tuple(pipeline.in_order(settings.steps))))
        self.capture_data_dependent = capture_data_dependent
        self.used = False
        self._key = keys.key_of(steps)
        # Equal for hooks that would compile alike, so that Dynamo can reuse its code.
        rest = replace(settings, steps=())
        self.identity: object = (keys.identity_of(steps), rest, capture_data_dependent)
        self._edits = 0
        self._edits_at_forward: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def inside(self, outer: "Snapshot | None") -> "Snapshot":
        """These hooks, within installed ones. Built-in passes run once, as the inner ones say."""
        if outer is None:
            return self
        outer.used = True
        mine, theirs = self.settings, outer.settings
        if _built_in_text(mine.steps) != _built_in_text(theirs.steps):
            warn_once(
                f"the passes {_built_in_text(mine.steps)!r} take the place of the installed "
                f"{_built_in_text(theirs.steps)!r} in the code that they compile"
            )
        hooks = {step.name: step.hook for step in mine.steps}
        steps = [
            replace(step, name=f"installed {step.name}") if step.name in hooks else step
            for step in theirs.steps
            if not step.built_in and hooks.get(step.name) != step.hook
        ]
        instruments = [each for each in theirs.instruments if each not in mine.instruments]
        joined = Settings(
            (*steps, *mine.steps),
            (*instruments, *mine.instruments),
            mine.dump_dir or theirs.dump_dir,
            mine.check_ranks,
        )
        return Snapshot(joined, self.capture_data_dependent)

    def attach(self, model: nn.Module, again: bool = True) -> bool:
        """Attaches the model's DDP and FSDP2 modules. False if it has none."""
        routing = functools.partial(routing_for, self.settings.steps, self.settings.check_ranks)
        said = attach.attach(model, routing, again)
        if said is None:
            return False
        self.used = True
        if job := state.attach():
            no_collectives.accounted_for(job)
        own = any(not step.built_in for step in self.settings.steps)
        for sentence in said:
            attach.say(sentence + ". Its collectives are in no graph for your hooks to see" * own)
        return True

    def run(self, graph: Graph, stage: str, others: Callable[[Graph], None] | None) -> None:
        self._note_compilation()
        with keys.noting_changes(self.settings.steps):
            self._run(graph, stage, others)
        self._key = keys.key_of(self.settings.steps)  # What a hook does to itself is no edit.

    def _run(self, graph: Graph, stage: str, others: Callable[[Graph], None] | None) -> None:
        runner = graph.__dict__.pop(_RUNNER, None)
        if runner is None:
            if tracing.phase() == "backward":
                joint.drop_copies(graph)
            runner = Runner(self.settings, graph, tracing.phase(), tracing.is_outermost(graph))
            if stage == "post":  # Someone has set Inductor's pre pass after `install`.
                if any(step.stage == "pre" for step in self.settings.steps):
                    warn_once("another pass took Inductor's pre slot, so pre-stage hooks run late")
                runner.stage("pre")
        runner.stage(stage, others)
        if stage == "pre":
            setattr(graph, _RUNNER, runner)
        else:
            runner.finish()

    def cache_key(self) -> str | None:
        """The hooks' part of Inductor's cache key. None bypasses the cache."""
        self._note_compilation()
        settings = self.settings
        if settings.instruments or settings.dump_dir or tracing.torch_trace_is_on():
            return None  # They were asked to show the passes at work.
        key = keys.key_of(settings.steps)
        self._edits += key != self._key
        self._key = key
        if reason := keys.why_bypass(key):
            warn_once(
                f"the compile cache is bypassed, because {reason}. "
                "Register it with a cache_key= that covers what it depends on"
            )
            return None
        if compilation := tracing.compilation():
            # A forward and its lazy backward are cached as one, under the forward's key.
            if tracing.phase() != "backward":
                self._edits_at_forward[compilation] = self._edits
            elif self._edits_at_forward.get(compilation) != self._edits:
                return None
        sources = caching.sources() if any(part.hook.reads_source for part in key) else []
        if sources is None:
            warn_once(
                "the compile cache is bypassed, because a hook reads where nodes came from, "
                "in a graph that Dynamo did not trace"
            )
            return None
        by_rank = (not step.built_in or step.name in pipeline.BY_RANK for step in settings.steps)
        reads_rank = dist.is_initialized() and any(by_rank)
        world = (memberships(), state.attach() and group_aliases(), reads_rank and dist.get_rank())
        parts = (key, settings.check_ranks, world, gradients.replicated(), sources, _shard_shapes())
        return keys.digest(parts)

    def _note_compilation(self) -> None:
        self.used = True
        gradients.replicated()
        if current := state.attach():
            current.reporter.compiling_again()
            no_collectives.compiled(current, self.settings.check_ranks)
            if self.settings.check_ranks or any(step.built_in for step in self.settings.steps):
                no_collectives.hiding_collectives()


def _shard_shapes() -> list[list[int]]:
    """PyTorch's key has only a DTensor's whole shape, which ranks with uneven shards share."""
    values = (each.value for each in tracing.real_arguments())
    sharded = (each for each in values if isinstance(each, nn.Parameter) and is_sharded(each))
    return [list(compat.local_part(each).shape) for each in sharded]


def _built_in_text(steps: Sequence[Step]) -> str:
    return pipeline.to_text([step for step in steps if step.built_in])
