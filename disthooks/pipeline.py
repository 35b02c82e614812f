"""Pipelines: their text, and the order of their steps."""

import dataclasses
import heapq
import inspect
import itertools
import pkgutil
import re
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph

from comms.text import warn_once
from disthooks.context import PassContext
from disthooks.errors import unknown
from disthooks.passes import Bucket, Compress, Merge, Overlap, SameHost
from disthooks.passes.base import Pass

Hook = Pass | Callable[[Graph, PassContext], object]
STAGES = ("pre", "post")
# In the order in which they run.
BUILT_IN: dict[str, type[Pass]] = {p.name: p for p in (Merge, Bucket, Compress, SameHost, Overlap)}
DEFAULT = ("merge", "bucket", "same_host", "overlap")


@dataclass(frozen=True)
class Step:
    hook: Hook
    name: str
    stage: str = "post"
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    cache_key: object = None

    @property
    def built_in(self) -> bool:
        return type(self.hook) in BUILT_IN.values()

    def run(self, graph: Graph, ctx: PassContext) -> object:
        return self.hook.apply(graph, ctx) if isinstance(self.hook, Pass) else self.hook(graph, ctx)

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
    if isinstance(hook, type) and issubclass(hook, Pass):
        hook = hook()
    if not isinstance(hook, Pass):
        try:
            inspect.signature(hook).bind("graph", "ctx")
        except (TypeError, ValueError):
            raise TypeError(f"a hook is a function (graph, ctx) or a Pass, not {hook!r}") from None
    if stage not in STAGES:
        raise unknown("stage", stage, STAGES)
    function = getattr(hook, "func", hook)
    own = (
        hook.name if isinstance(hook, Pass) else getattr(function, "__name__", type(hook).__name__)
    )
    before, after = (
        (names,) if isinstance(names, str) else tuple(names) for names in (before, after)
    )
    step = Step(hook, name or own, stage, before, after, cache_key)
    if step.built_in and (step.name, stage) != (own, "post"):
        raise ValueError(f"the built-in pass {own!r} runs once, under its name, at the post stage")
    if not step.built_in and step.name in (*BUILT_IN, "default"):
        raise ValueError(f"{step.name!r} is the name of a built-in pass; choose another")
    return step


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
            name = next(
                (n for n, step in steps.items() if str(step).split(":")[0] == item[1:]), item[1:]
            )
            if name not in steps and name not in BUILT_IN:
                raise unknown("pass", name, {*steps, *BUILT_IN})
            if steps.pop(name, None) is None and not has_default:
                in_vain.append(item)
            named.discard(name)
        else:
            step = make_step(_from_text(item) if isinstance(item, str) else item)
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
    texts = {step.name: str(step) for step in steps if step.built_in}
    own = [str(step) for step in steps if not step.built_in]
    built_in = [texts[name] for name in BUILT_IN if name in texts]
    if all(name in texts for name in DEFAULT):
        built_in = ["default", *(text for text in built_in if text not in DEFAULT)]
    return ",".join(own + built_in)


def in_order(steps: Sequence[Step], complete: bool = True) -> list[Step]:
    """The user's hooks as registered and then the built-in passes, but for `before` and `after`.

    Until the pipeline is `complete`, a constraint may name a hook that is still to come.
    """
    by_name = {step.name: step for step in steps}
    names = [step.name for step in steps if step.name not in BUILT_IN] + list(BUILT_IN)
    edges = set(itertools.pairwise(BUILT_IN))
    for step in steps:
        edges |= {(step.name, other) for other in step.before}
        edges |= {(other, step.name) for other in step.after}
    if complete and (missing := {name for edge in edges for name in edge} - set(names)):
        raise unknown("pass", min(missing), names)
    edges = {edge for edge in edges if set(edge) <= set(names)}
    stage = {name: STAGES.index(by_name[name].stage) if name in by_name else 1 for name in names}
    for first, second in sorted(edges):
        if stage[first] > stage[second] and second not in BUILT_IN:
            raise ValueError(f"{first!r} (post stage) cannot run before {second!r} (pre stage)")
    blockers = {name: {first for first, second in edges if second == name} for name in names}
    ready = [index for index, name in enumerate(names) if not blockers[name]]
    ordered = []
    while ready:
        ordered.append(names[heapq.heappop(ready)])
        for index, name in enumerate(names):
            if ordered[-1] in blockers[name]:
                blockers[name].remove(ordered[-1])
                if not blockers[name]:
                    heapq.heappush(ready, index)
    if len(ordered) < len(names):
        raise ValueError(f"before= and after= form a cycle: {_cycle(blockers)}")
    return sorted(
        (by_name[name] for name in ordered if name in by_name), key=lambda s: stage[s.name]
    )


def _cycle(blockers: dict[str, set[str]]) -> str:
    path = [next(name for name, waiting in blockers.items() if waiting)]
    while path.count(path[-1]) < 2:
        path.append(min(blockers[path[-1]]))
    return " -> ".join(reversed(path[path.index(path[-1]) :]))
