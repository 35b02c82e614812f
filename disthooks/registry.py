"""`HookRegistry`, the object that users hold."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack, overload

import torch

from comms.job import state
from comms.text import warn_once
from disthooks import pipeline
from disthooks.compat import frames
from disthooks.driver import compiling
from disthooks.driver.export import rewrite_exported
from disthooks.driver.runner import Settings
from disthooks.driver.snapshot import Snapshot
from disthooks.errors import unknown
from disthooks.instruments import _adapt
from disthooks.parallel import model_numbers
from disthooks.pipeline import Hook

H = TypeVar("H")
M = TypeVar("M", bound=torch.nn.Module)


class _HookOptions(TypedDict, total=False):
    name: str | None
    stage: str
    before: str | Iterable[str]
    after: str | Iterable[str]
    cache_key: object


class HookRegistry:
    """A pipeline of passes for `torch.compile`'s post-grad graphs.

    `passes` is pipeline text, like `"default,compress:codec=int8"`, or a sequence of names, passes
    and functions; `str()` of a registry gives that text back. `compile`, `install`, `attach` and
    `export` each take a snapshot, which a later `register` does not change.
    """

    def __init__(
        self,
        passes: str | Sequence[str | Hook] = "default",
        *,
        instruments: Iterable[Any] = (),
        dump_dir: str | os.PathLike[str] | None = None,
        check_ranks: bool = True,
        capture_data_dependent: bool = True,
    ) -> None:
        self._steps = pipeline.parse(passes)
        self._instruments = tuple(map(_adapt, instruments))
        self._dump_dir = dump_dir
        self._check_ranks = check_ranks
        self._capture_data_dependent = capture_data_dependent
        model_numbers.follow_construction()

    @overload
    def register(self, hook: None = None, **options: Unpack[_HookOptions]) -> Callable[[H], H]: ...

    @overload
    def register(self, hook: H, **options: Unpack[_HookOptions]) -> H: ...

    def register(
        self,
        hook: Any = None,
        *,
        name: str | None = None,
        stage: str = "post",
        before: str | Iterable[str] = (),
        after: str | Iterable[str] = (),
        cache_key: object = None,
    ) -> Any:
        """Add a function `(graph, ctx)` or a `Pass`. A decorator too, bare or with arguments.

        It also takes one pass as text, and Inductor's `CustomGraphPass` and `PatternMatcherPass`.
        `cache_key` is a value, or a function that gives one, for what else the hook depends on.
        """
        if hook is None:
            options: Any = {"before": before, "after": after, "cache_key": cache_key}
            return functools.partial(self.register, name=name, stage=stage, **options)
        step = pipeline.make_step(hook, name, stage, before, after, cache_key)
        step = pipeline.numbered(step, self._steps)
        if any(other.name == step.name for other in self._steps):
            raise ValueError(
                f"a hook named {step.name!r} is already registered; pass another name="
            )
        pipeline.in_order([*self._steps, step], complete=False)
        self._steps.append(step)
        return hook

    def unregister(self, name: str) -> None:
        """Remove a hook or a built-in pass."""
        kept = [step for step in self._steps if name not in (step.name, step.family)]
        if len(kept) == len(self._steps):
            raise unknown("pass", name, [step.name for step in kept])
        self._steps = kept

    def compile(self, model_or_function: Any = None, **torch_compile_kwargs: Any) -> Any:
        """`torch.compile`, with these hooks on this callable alone."""
        if model_or_function is None:
            return functools.partial(self.compile, **torch_compile_kwargs)
        return compiling.compile_with(self._snapshot(), model_or_function, torch_compile_kwargs)

    def install(self) -> "Installation":
        """Hook all that this thread, or a backward pass, compiles from now on."""
        return Installation(self._snapshot())

    def attach(self, model: M) -> M:
        """Give a DDP or FSDP2 model this pipeline's transports and codecs, and the check.

        Call it on all ranks, once the model is wrapped or sharded. Returns the same model.
        """
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"attach takes an nn.Module, not {type(model).__name__}")
        if not self._snapshot().attach(model):
            raise ValueError(
                f"{type(model).__name__} has no DDP or FSDP2 module in it. Pass what "
                "DistributedDataParallel returned, or the root that was given to fully_shard"
            )
        return model

    def export(
        self,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        **torch_export_kwargs: Any,
    ) -> torch.export.ExportedProgram:
        """`torch.export.export`, with the passes applied. Loading it needs only `import comms`."""
        hooks = self._snapshot()
        with frames.capturing() if hooks.capture_data_dependent else contextlib.nullcontext():
            program = torch.export.export(module, args, kwargs, **torch_export_kwargs)
        return rewrite_exported(program, hooks.settings)

    def _snapshot(self) -> Snapshot:
        state.attach()  # From here on this rank answers its peers, even if it never compiles.
        folder = self._dump_dir or os.environ.get("DISTHOOKS_DUMP")
        dump_dir = Path(folder).absolute() if folder else None
        settings = Settings(tuple(self._steps), self._instruments, dump_dir, self._check_ranks)
        return Snapshot(settings, self._capture_data_dependent)

    def __str__(self) -> str:
        return pipeline.to_text(pipeline.in_order(self._steps, complete=False))

    def __repr__(self) -> str:
        return f"HookRegistry({str(self)!r})"


class Installation:
    """Installed hooks. Leaving the `with` block, or `remove()`, takes them out again."""

    def __init__(self, hooks: Snapshot) -> None:
        self._hooks = hooks
        self._undo: Callable[[], None] | None = compiling.install(hooks)
        state.installations.add(self)  # The script may make its process group later.

    def remove(self) -> None:
        if self._undo is None:
            return
        self._undo()
        self._undo = None
        state.installations.remove(self)
        if not self._hooks.used:
            warn_once(
                "the installed hooks never ran. They see only what this thread compiles afresh, "
                "with torch.compile's default backend, and while Inductor's post-grad slots are "
                "not both overwritten"
            )

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
