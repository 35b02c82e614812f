"""The key of a pipeline's steps, and the reasons to bypass the cache."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from disthooks.compat import caching, foreign
from disthooks.driver.cache_key.fingerprint import Fingerprint, Unkeyable, fingerprint
from disthooks.pipeline import Step


class StepKey(NamedTuple):
    name: str
    stage: str
    hook: Fingerprint
    given: str  # the digest of the user's `cache_key`, if there is one
    problem: str = ""  # why the step has no key


Key = tuple[StepKey, ...]
_state_before_running: dict[str, str] = {}


def key_of(steps: Sequence[Step]) -> Key:
    return tuple(map(_key_of_step, steps))


def _key_of_step(step: Step) -> StepKey:
    hook = Fingerprint(str(step) if step.built_in else "", False, 0)
    try:
        key = step.cache_key
        given: list[object] = [] if key is None else [key() if callable(key) else key]
        if isinstance(step.hook, foreign.GraphPass):
            if (uuid := step.hook.uuid()) is None and not given:
                raise Unkeyable("has None for its uuid()")
            given.append(uuid)
        if not step.built_in:
            hook = fingerprint(step.hook, vouched=bool(given))
        return StepKey(step.name, step.stage, hook, fingerprint(given).digest if given else "")
    except Unkeyable as problem:
        return StepKey(step.name, step.stage, hook, "", str(problem))


def identity_of(steps: Sequence[Step]) -> list[object]:
    """A value that is equal for steps that compile alike.

    A step with no key is equal only to itself, until the user edits something that it reads.
    """
    pairs = zip(steps, key_of(steps), strict=True)
    return [(step, _unkeyed_state(step)) if part.problem else part for step, part in pairs]


def _unkeyed_state(step: Step) -> str:
    """The digest of what can be read of a hook, but for the changes that hooks have made."""
    try:
        state = fingerprint(step.hook, vouched=True, limit=2_000).digest  # It may hold a model.
    except Unkeyable:
        return ""
    return _state_before_running.get(state, state)


@contextlib.contextmanager
def noting_changes(steps: Sequence[Step]) -> Iterator[None]:
    """Notes what the hooks that run in the block change of the data that they read.

    A later process that hit the cache would skip such a change, and then compile its other graphs
    with the wrong data. So a mark beside the cache tells it to bypass.
    """
    key = key_of(steps)
    unkeyed = [(s, _unkeyed_state(s)) for s, part in zip(steps, key, strict=True) if part.problem]
    yield
    for step, state in unkeyed:
        _state_before_running[_unkeyed_state(step)] = state
    for old, new in zip(key, key_of(steps), strict=True):
        if not (unkeyed or old.given) and old.hook.digest != new.hook.digest:
            with contextlib.suppress(OSError):  # Then Inductor cannot store the graph either.
                _mark(key, old).parent.mkdir(parents=True, exist_ok=True)
                _mark(key, old).touch()


def why_bypass(key: Key) -> str | None:
    """The reason why graphs under this key must not be cached, if there is one."""
    for part in key:
        if part.problem:
            return f"the hook {part.name!r} {part.problem}"
        if os.path.exists(_mark(key, part)):
            return f"the hook {part.name!r} reads data that changes when the hooks run"
    return None


def _mark(key: Key, changed: StepKey) -> Path:
    name = digest(([part.hook.digest for part in key], changed.name))
    return caching.folder() / "disthooks" / name


def digest(value: object) -> str:
    """The digest of a value's text and of this library, whose code shapes every graph."""
    return hashlib.sha256(_own_digest() + ascii(value).encode()).hexdigest()


@functools.cache
def _own_digest() -> bytes:
    root = Path(__file__).parents[3]
    files = sorted(path for name in ("comms", "disthooks") for path in (root / name).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()
