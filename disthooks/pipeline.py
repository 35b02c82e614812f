"""Pipelines: their text, and the order of their steps."""

import dataclasses
import functools
import graphlib
import inspect
import itertools
import pkgutil
import re
import types
import typing
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph

from comms.agreement.plan import Pipeline
from comms.text import warn_once
from disthooks.compat import foreign
from disthooks.context import PassContext
from disthooks.errors import unknown
from disthooks.graph.moving import stable_order
from disthooks.pass_base import Pass
from disthooks.passes import Bucket, Chunk, Compress, Merge, Overlap, SameHost, SequenceParallel

Hook = Pass | Callable[[Graph, PassContext], object]
STAGES = ("pre", "post")
# In the order in which they run.
BUILT_IN: dict[str, type[Pass]] = {
    p.name: p for p in (Merge, SequenceParallel, Chunk, Bucket, Compress, SameHost, Overlap)
}
DEFAULT = ("merge", "bucket", "same_host", "overlap")
# These join or cut collectives, by what one rank's graph shows. Ranks that differ do without them.
REGROUPING = ("merge", "sequence_parallel", "chunk", "bucket")
JOINT = ("sequence_parallel",)  # These also run on a training step's joint graph.
BY_RANK = ("sequence_parallel",)  # These give each rank a graph of its own.
_CARRYING = ("compress", "same_host")  # These change only how a collective travels.
_REPEATABLE = ("compress",)  # The second is named `compress#2`, and so on.
# A hook may have the name of any other built-in pass, in a pipeline without that pass.
_RESERVED = ("default", *DEFAULT, *_REPEATABLE)


@dataclass(frozen=True)
class Step:
    """A hook or a pass, with its name and its place in a pipeline."""

    hook: Hook
    name: str
    stage: str = "post"
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    cache_key: object = None

    @property
    def built_in(self) -> bool:
        return type(self.hook) in BUILT_IN.values()

    @property
    def family(self) -> str | None:
        """The name of its built-in pass, which several steps may share. None for a user's hook."""
        return self.hook.name if self.built_in else None  # type: ignore[union-attr]

    @functools.cached_property
    def is_inductors(self) -> bool:
        """Whether it was written for Inductor, and so knows no context."""
        hook = self.hook
        if isinstance(hook, foreign.PatternPass) or foreign.is_inference_aware(hook):
            return True
        return isinstance(hook, foreign.GraphPass) and not _takes_context(hook)

    def run(self, graph: Graph, ctx: PassContext) -> object:
        if isinstance(self.hook, Pass):
            return self.hook.apply(graph, ctx)
        if not self.is_inductors:
            return self.hook(graph, ctx)
        if not isinstance(self.hook, foreign.PatternPass):
            foreign.call(self.hook, graph, ctx.phase)
        elif matches := foreign.match(self.hook, graph):
            ctx.count("matches", matches)
        return None

    def __str__(self) -> str:
        hook = self.hook
        owner = hook if inspect.isroutine(hook) else type(hook)
        path = hook.name if self.built_in else f"{owner.__module__}.{owner.__qualname__}"  # type: ignore[union-attr]
        fields = dataclasses.fields(hook) if isinstance(hook, Pass) else ()
        options = [
            (f.name, getattr(hook, f.name))
            for f in fields
            if getattr(hook, f.name) != f.default or f.name == "codec"
        ]
        return ":".join([path, *(f"{name}={_option_text(value)}" for name, value in options)])


def make_step(
    hook: Any,
    name: str | None = None,
    stage: str = "post",
    before: str | Iterable[str] = (),
    after: str | Iterable[str] = (),
    cache_key: object = None,
) -> Step:
    if isinstance(hook, str):
        hook = _from_text(hook)
    if isinstance(hook, type) and issubclass(hook, Pass | foreign.GraphPass):
        hook = hook()
    if not isinstance(hook, Pass | foreign.GraphPass | foreign.PatternPass) and (
        hook is foreign.PatternPass or not _takes_context(hook)
    ):
        raise TypeError(
            "a hook is a function (graph, ctx), a Pass, or one of Inductor's CustomGraphPass and "
            f"PatternMatcherPass objects, not {hook!r}"
        )
    if stage not in STAGES:
        raise unknown("stage", stage, STAGES)
    function = getattr(hook, "func", hook)
    own = (
        hook.name if isinstance(hook, Pass) else getattr(function, "__name__", type(hook).__name__)
    )
    if isinstance(hook, foreign.PatternPass):
        own = hook.pass_name or own
    before, after = (
        (names,) if isinstance(names, str) else tuple(names) for names in (before, after)
    )
    step = Step(hook, name or own, stage, before, after, cache_key)
    if step.built_in and (step.name, stage) != (own, "post"):
        runs = "runs" if own in _REPEATABLE else "runs once,"
        raise ValueError(f"the built-in pass {own!r} {runs} under its name, at the post stage")
    if not step.built_in and step.name in _RESERVED:
        raise ValueError(f"{step.name!r} is the name of a built-in pass; choose another")
    return step


def _takes_context(hook: Any) -> bool:
    try:
        inspect.signature(hook).bind("graph", "ctx")
    except (TypeError, ValueError):
        return False
    return True


def numbered(step: Step, others: Collection[Step]) -> Step:
    """A pass that may be repeated gets a free name, unless an earlier one has its options."""
    if not step.built_in or step.name not in _REPEATABLE:
        return step
    if same := next((other for other in others if other.hook == step.hook), None):
        return dataclasses.replace(step, name=same.name)
    names = itertools.chain([step.name], (f"{step.name}#{n}" for n in itertools.count(2)))
    taken = {other.name for other in others}
    return dataclasses.replace(step, name=next(name for name in names if name not in taken))


def parse(passes: str | Sequence[str | Hook]) -> list[Step]:
    """Steps in the order in which they are named. Naming a pass of `default` sets its options."""
    if not isinstance(passes, str | Sequence):
        raise TypeError(f"passes must be pipeline text or a sequence, not {passes!r}")
    steps: dict[str, Step] = {}
    named: set[str] = set()
    in_vain: list[str] = []  # removals that come ahead of anything to remove
    has_default = False
    for item in _items(passes):
        if item == "default":
            has_default = True
            steps |= {name: make_step(BUILT_IN[name]) for name in DEFAULT if name not in steps}
        elif isinstance(item, str) and item.startswith("-"):
            name = item[1:]
            gone = [n for n, step in steps.items() if name in (n, step.family)]
            gone = gone or [n for n, step in steps.items() if str(step).split(":")[0] == name][:1]
            if not gone and name not in BUILT_IN:
                raise unknown("pass", name, {*steps, *BUILT_IN})
            if not gone and not has_default:
                in_vain.append(item)
            steps = {n: step for n, step in steps.items() if n not in gone}
            named -= {*gone}
        else:
            step = make_step(item)
            step = numbered(step, steps.values())
            if step.name in named:
                raise ValueError(f"the pipeline names {step.name!r} twice")
            named.add(step.name)
            steps[step.name] = step
    if text := ",".join(in_vain):
        warn_once(
            f"{text!r} removes nothing, because a pipeline starts empty. The passes are: "
            f"{', '.join(steps) or 'none'}. To remove from the default ones, write 'default,{text}'"
        )
    return list(steps.values())


def _items(passes: str | Sequence[str | Hook]) -> Iterable[str | Hook]:
    for item in [passes] if isinstance(passes, str) else passes:
        yield from (
            filter(None, map(str.strip, item.split(","))) if isinstance(item, str) else [item]
        )


def _from_text(text: str) -> Any:
    name, *settings = text.split(":")
    found: Any = BUILT_IN.get(name)
    if found is None:
        if "." not in name:
            raise unknown("pass", name, [*BUILT_IN, "default"])
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"cannot import the pass {name!r}: {error}") from error
    is_pass = isinstance(found, type) and issubclass(found, Pass)
    known = {field.name for field in dataclasses.fields(found)} if is_pass else set()
    options: dict[str, Any] = {}
    for setting in settings:
        option, equals, value = setting.partition("=")
        if option not in known:
            raise unknown(f"option of {name}", option, known)
        if not equals or option in options:
            raise ValueError(f"write {name}:{option}=VALUE, once")
        options[option] = _option_value(
            value, typing.get_type_hints(found)[option], f"{name}:{option}"
        )
    return found(**options) if is_pass else found


def _option_value(text: str, annotation: Any, where: str) -> Any:
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    kinds = typing.get_args(annotation) if is_union else (annotation,)
    if text.lower() == "none" and type(None) in kinds:
        return None
    if bool in kinds and text.lower() in ("true", "false", "1", "0"):
        return text.lower() in ("true", "1")
    for kind in (int, float, str):
        if kind in kinds:
            try:
                return kind(text)
            except ValueError:
                continue
    expected = " or ".join(
        getattr(kind, "__name__", str(kind)) for kind in kinds if kind is not type(None)
    )
    raise ValueError(f"{where} must be {expected}, not {text!r}")


def _option_text(value: object) -> str:
    if isinstance(value, float):
        return re.sub(r"\.0$", "", repr(value))
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def to_text(steps: Sequence[Step]) -> str:
    """Text that parses to the same passes, provided that the user's own can be imported."""
    own = [str(step) for step in steps if not step.built_in]
    built_in = [str(step) for name in BUILT_IN for step in steps if step.family == name]
    if {step.family for step in steps}.issuperset(DEFAULT):
        built_in = ["default", *(text for text in built_in if text not in DEFAULT)]
    return ",".join(own + built_in)


def summary(steps: Sequence[Step]) -> Pipeline:
    """What run time is told of a pipeline."""
    regrouping, carrying = (
        tuple(step.name for step in steps if step.family in names)
        for names in (REGROUPING, _CARRYING)
    )
    return Pipeline(to_text(steps), regrouping, carrying)


def in_order(steps: Sequence[Step], complete: bool = True) -> list[Step]:
    """The user's hooks as registered and then the built-in passes, but for `before` and `after`.

    Until the pipeline is `complete`, a constraint may name a hook that is still to come.
    """
    by_name = {step.name: step for step in steps}
    # A built-in pass that is left out still marks a place.
    places = (n for n in BUILT_IN if n not in by_name or by_name[n].built_in)
    families = {n: [step.name for step in steps if step.family == n] or [n] for n in places}
    built_in = [name for family in families.values() for name in family]
    names = [step.name for step in steps if not step.built_in] + built_in
    edges = set(itertools.pairwise(built_in))
    for step in steps:
        edges |= {(step.name, families.get(other, [other])[0]) for other in step.before}
        edges |= {(families.get(other, [other])[-1], step.name) for other in step.after}
    if complete and (missing := {name for edge in edges for name in edge} - set(names)):
        raise unknown("pass", min(missing), names)
    stage = {name: STAGES.index(by_name[name].stage) if name in by_name else 1 for name in names}
    predecessors: dict[str, list[str]] = {name: [] for name in names}
    for first, second in sorted(edge for edge in edges if set(edge) <= set(names)):
        if stage[first] > stage[second]:
            raise ValueError(f"{first!r} (post stage) cannot run before {second!r} (pre stage)")
        predecessors[second].append(first)
    try:
        ordered = [by_name[name] for name in stable_order(predecessors) if name in by_name]
    except graphlib.CycleError as error:
        raise ValueError(f"before= and after= form a cycle: {' -> '.join(error.args[1])}") from None
    return sorted(ordered, key=lambda step: stage[step.name])
