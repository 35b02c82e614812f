"""A digest of all that a hook's behaviour can depend on, for Inductor's cache key.

The walk reads the user's code and data. Where it reaches a library, `safe_names` must know the
function or class. Whatever it can neither read nor trust makes the hook `Unkeyable`.
"""

import builtins
import collections
import dataclasses
import datetime
import dis
import functools
import hashlib
import importlib
import io
import logging
import operator
import os
import pathlib
import re
import sys
import types
import typing
import warnings
from collections.abc import Mapping
from typing import Any

import numpy
import torch
import torch.distributed as dist

from comms import World
from disthooks.compat import tracing
from disthooks.driver.cache_key import safe_names
from disthooks.driver.cache_key.bytecode import Use, uses_in
from disthooks.driver.cache_key.reach import Reach
from disthooks.driver.cache_key.safe_names import is_library

_BY_REPR = (
    type(None), int, float, complex, str, bytes, bytearray, range, type(...), type(NotImplemented),
    pathlib.PurePath, datetime.timedelta, numpy.generic, numpy.dtype,
    torch.dtype, torch.device, torch.memory_format, torch.layout, dist.DeviceMesh, World,
)  # fmt: skip
# Descriptors that hold no state. The last is that of a named tuple.
_FIELDS = (
    types.GetSetDescriptorType, types.MemberDescriptorType, type(vars(dis.Positions)["lineno"]),
)  # fmt: skip
_NATIVE_METHODS = (
    types.BuiltinFunctionType, types.MethodDescriptorType, types.ClassMethodDescriptorType,
    types.WrapperDescriptorType, types.MethodWrapperType,
)  # fmt: skip
_NATIVE_FUNCTIONS = (type(numpy.sum).__name__, "cython_function_or_method")
# What wraps other objects, and the attributes that hold them.
_PARTS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    type(functools.cache(abs)): ("__wrapped__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    slice: ("start", "stop", "step"),
    re.Pattern: ("pattern", "flags"),
    dataclasses.Field: ("name", "default", "metadata"),
    types.GenericAlias: ("__origin__", "__args__"),
    types.UnionType: ("__args__",),
}
# Python's notes on a class. They count only if some code names them.
_NOTES = {"__doc__", "__annotations__", "__annotate_func__", "__annotations_cache__", "_abc_impl"}
_NOTES |= {"__firstlineno__", "__slotnames__", "__orig_bases__"}
_GETTERS = (getattr, hasattr, operator.attrgetter, operator.methodcaller)
_WRITE_MODES = ("w", "a", "wt", "at", "wb", "ab")
_MISSING = object()
_MAX_OBJECTS = 20_000
_MAX_ARRAY_BYTES = 1 << 20


class Unkeyable(Exception):
    """Says what the hook does that no key can cover."""


def fingerprint(item: object, vouched: bool = False) -> str:
    """Of a hook, or of the value of a `cache_key`, which is never run.

    With `vouched`, the user's `cache_key` answers for whatever cannot be followed.
    """
    walk = _Walk(vouched, runs=callable(item) or hasattr(item, "apply"))
    try:
        walk.visit(item)
        walk.finish()
    except RecursionError:
        raise Unkeyable("holds objects that are nested too deeply") from None
    except Unkeyable:
        raise
    except Exception as error:  # A user's object may raise anything, and the job must go on.
        raise Unkeyable(f"holds something that cannot be read ({error!r})") from error
    return walk.hash.hexdigest()


@functools.cache
def own_fingerprint() -> str:
    """Of this library, whose code shapes every graph."""
    root = pathlib.Path(__file__).parents[3]
    files = sorted(path for name in ("comms", "disthooks") for path in (root / name).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


class _Walk:
    def __init__(self, vouched: bool, runs: bool) -> None:
        self.hash = hashlib.sha256()
        self._vouched, self._runs = vouched, runs
        self._seen: dict[int, tuple[int, object]] = {}  # holds the object, so its id stays its own
        self._reach = Reach()
        self._passed_around: list[Any] = []  # modules and classes, whose attributes `finish` reads
        self._searched: list[types.ModuleType] = []  # modules that only `getattr` is given
        self._given_to_getattr: set[Use | None] = set()
        self._reads_environment = False

    def _write(self, *parts: object) -> None:
        self.hash.update(repr(parts).encode(errors="backslashreplace"))

    def _refuse(self, reason: str) -> None:
        """For state that cannot be read."""
        if not self._vouched:
            raise Unkeyable(reason)

    def _distrust(self, reason: str) -> None:
        """For code that may give another result in the next run."""
        if self._runs:
            self._refuse(reason)

    # Objects

    def visit(self, item: Any) -> None:
        kind = type(item)
        if (issubclass(kind, _BY_REPR) or _is_enum(kind)) and _is_library_class(kind):
            self._write(kind.__name__, item)
            self._reach.holds_path |= isinstance(item, pathlib.Path)
            if isinstance(item, str):
                self._reach.strings.add(item)
        elif kind in (tuple, frozenset):  # Whether two are one object is an accident.
            self._visit_new(item)
        elif id(item) in self._seen:
            self._write("again", self._seen[id(item)][0])
        elif len(self._seen) > _MAX_OBJECTS:
            self._refuse("reaches too many objects")
        else:
            self._seen[id(item)] = (len(self._seen), item)
            self._visit_new(item)

    def _visit_all(self, *items: Any) -> None:
        self._write(len(items))
        for item in items:
            self.visit(item)

    def _visit_new(self, item: Any) -> None:
        kind = type(item)
        if item is sys.stdout or item is sys.stderr:
            return self._write("output")
        self._write(kind.__module__, kind.__qualname__)
        self._reach.computes_names |= any(item is each for each in (*_GETTERS, vars, dir))
        if isinstance(item, _NATIVE_METHODS) or kind.__name__ in _NATIVE_FUNCTIONS:
            return self._native(item)
        if not _is_library_class(kind):
            self.visit(kind)
        if item is os.environ or item is os.getenv:
            self._reads_environment = True
            self._distrust("reads environment variables whose names are not constants")
        elif (name := tracing.name_in_torch_ops(item)) is not None or tracing.is_higher_order(item):
            self._write(name or str(item))
            self._reach.ops.append(item)
        elif isinstance(item, types.ModuleType):
            self._module(item)
        elif isinstance(item, types.FunctionType):
            self._function(item)
        elif isinstance(item, type):
            self._class(item)
        elif kind is numpy.ufunc and item is vars(numpy).get(name := item.__name__):
            self._write(name)
        elif parts := next((_PARTS[base] for base in kind.__mro__ if base in _PARTS), None):
            self._visit_all(*(getattr(item, part) for part in parts))
            if isinstance(item, functools.partial):
                self._reach.note_call(item.func)
            if kind not in _PARTS:
                self._state(item)
        elif kind in (operator.attrgetter, operator.itemgetter, operator.methodcaller):
            self._reach.strings_are_names |= kind is not operator.itemgetter
            maker, arguments = item.__reduce__()
            self._visit_all(*arguments, *getattr(maker, "args", ()), getattr(maker, "keywords", 0))
        elif kind.__module__ == "typing":
            self._visit_all(str(item), typing.get_args(item))
        elif isinstance(item, dist.ProcessGroup):
            self._write(item.group_name)
        elif isinstance(item, torch.Tensor | numpy.ndarray):
            self._array(item)
            self._state(item)
        elif isinstance(item, io.IOBase):
            if not item.closed and item.readable():
                self._refuse("holds a file that is open for reading")
        elif not isinstance(item, (logging.Logger, logging.LoggerAdapter, *_FIELDS)):
            self._instance(item)

    def _instance(self, item: Any) -> None:
        kind = type(item)
        if _is_library_class(kind) and not isinstance(item, tuple):
            self._require_safe(str(kind.__module__), kind.__name__)
        if isinstance(item, dict | types.MappingProxyType):
            self._visit_all(*item.items(), getattr(item, "default_factory", None))
        elif isinstance(item, list | tuple | collections.deque):
            self._visit_all(*item)
        elif isinstance(item, set | frozenset):
            self._visit_all(*sorted(item, key=lambda each: fingerprint(each, vouched=True)))
        elif base := next((b for b in (int, float, str, bytes) if isinstance(item, b)), None):
            self._visit_all(*base.__getnewargs__(item))
        elif isinstance(item, torch.fx.Node | torch.fx.Graph) or not _has_plain_state(item):
            return self._refuse(f"holds a {kind.__name__}, whose state cannot be read")
        self._state(item)

    def _state(self, item: Any) -> None:
        slots = {
            name: getattr(item, name, None)
            for base in type(item).__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
        }
        self._visit_all(*slots.items(), *(vars(item) if type(item).__dictoffset__ else {}).items())

    def _array(self, array: Any) -> None:
        if isinstance(array, torch.Tensor):
            plain = (
                type(array) in (torch.Tensor, torch.nn.Parameter) and array.layout == torch.strided
            )
            if not plain or array.is_meta or array.nbytes > _MAX_ARRAY_BYTES:
                return self._refuse("holds a large or unusual tensor")
            return self._write(array.dtype, array.shape, tracing.real_values(array))
        if array.nbytes > _MAX_ARRAY_BYTES or array.dtype.hasobject:
            return self._refuse("holds a large or unusual array")
        self._write(array.dtype, array.shape, array.tobytes())

    def _module(self, module: types.ModuleType) -> None:
        self._visit_all(module.__name__, _fallback(module))
        self._passed_around.append(module)
        if is_library(module.__name__) and not safe_names.has_safe_names(module.__name__):
            self._distrust(f"uses the module {module.__name__}, {safe_names.UNKNOWN}")

    def _class(self, kind: type) -> None:
        self._write(kind.__module__, kind.__qualname__)
        if not _is_library_class(kind) and _is_python_class(kind):
            self._passed_around.append(kind)
            members = [(name, each) for name, each in vars(kind).items() if name not in _NOTES]
            self._visit_all(*kind.__bases__, *members)
        elif not (_is_enum(kind) or issubclass(kind, numpy.generic | BaseException)):
            self._require_safe(str(kind.__module__), kind.__name__)

    # Code

    def _require_safe(self, module: str, name: str) -> None:
        self._reach.matches_patterns |= module.endswith(".pattern_matcher")
        if name == "open":
            self._distrust("reads files")
        elif not safe_names.is_safe(module, name):
            self._distrust(f"uses {module}.{name}, {safe_names.UNKNOWN}")

    def _native(self, function: Any) -> None:
        """A function or a method that is written in C."""
        module = getattr(function, "__module__", None)  # A method has none.
        self._write(module, function.__qualname__)
        owner = getattr(function, "__self__", getattr(function, "__objclass__", None))
        if owner is torch.Tensor.__base__:
            owner = torch.Tensor
        if module or owner is None:
            self._require_safe(module or "", function.__name__)
        else:
            self._reach.attributes.add(function.__name__)
            self.visit(owner)

    def _function(self, function: types.FunctionType) -> None:
        code, home = function.__code__, function.__globals__.get("__name__")
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closure = {name: cell.cell_contents for name, cell in cells if _is_filled(cell)}
        self._write(function.__name__)
        if is_library(home) and code.co_filename != "<string>":
            return self._library_function(function, str(home), closure)
        self._reach.functions.add(function.__name__)
        self._write(function.__doc__)
        self._visit_all(function.__defaults__, function.__kwdefaults__, vars(function))
        self._code(code)
        scopes = {"global": vars(builtins) | function.__globals__, "closure": closure}
        for use in uses_in(code):
            # A string's hash differs between runs, but no more than the order of a set does.
            if not (use.kind == "global" and use.root == "hash" and code.co_name == "__hash__"):
                self._use(use, scopes)

    def _library_function(
        self, function: types.FunctionType, home: str, closure: dict[str, Any]
    ) -> None:
        module, name = function.__module__, function.__qualname__
        self._write(module, name)
        if is_library(module) and _lookup(module, name) is function:
            owner = name.split(".")[0]
            if owner != name:
                self._reach.attributes.add(function.__name__)
            return self._require_safe(module, owner)
        # The library made it at run time, perhaps as a wrapper around the user's code.
        self._require_safe(home, function.__code__.co_qualname.split(".")[0])
        held = [each for name, each in closure.items() if "cache" not in name]
        self._visit_all(*held, function.__defaults__, vars(function).get("__wrapped__"))

    def _code(self, code: types.CodeType) -> None:
        self._write(
            code.co_code, code.co_names, code.co_varnames, code.co_argcount, code.co_exceptiontable
        )
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                self._code(constant)
            else:
                self.visit(constant)

    def _use(self, use: Use, scopes: dict[str, dict[str, Any]]) -> None:
        item, rest = self._resolve(use, scopes)
        if use.aliased:
            return
        self._reach.attributes.update(rest)
        if use.called and (rest or use.kind == "computed"):
            self._reach.called.add(rest[-1] if rest else "")
        if item is _MISSING or use.kind == "constant":
            return
        strings = [self._string(each, scopes) for each in use.arguments]
        if item is open and use.called and set(strings[1:]).intersection(_WRITE_MODES):
            self._write("open")
        elif (
            (item is os.environ or item is os.getenv)
            and rest in ((), ("get",))
            and any(strings[:1])
        ):
            self._reads_environment = True
            self._visit_all("environ", strings[0])
        elif any(item is getter for getter in _GETTERS) and use.called and use.arguments:
            self._write(item.__name__)
            names = use.arguments if isinstance(item, type) else use.arguments[1:2]
            for name in names:
                self._read_by_name(name, scopes)
            self._given_to_getattr.update(() if isinstance(item, type) else use.arguments[:1])
        elif use in self._given_to_getattr and type(item) is types.ModuleType and not rest:
            self._visit_all(item.__name__, _fallback(item))
            self._searched.append(item)
        else:
            self.visit(item)
            if use.called and not rest:
                self._reach.note_call(item)

    def _read_by_name(self, use: Use | None, scopes: dict[str, dict[str, Any]]) -> None:
        if name := self._string(use, scopes):
            self._reach.constant_names.add(name)
        elif use and use.path:  # `getattr(torch, self.dtype)` takes a string that the hook holds.
            self._reach.strings_are_names = True
        else:
            self._reach.computes_names = True

    def _string(self, use: Use | None, scopes: dict[str, dict[str, Any]]) -> str | None:
        item, rest = self._resolve(use, scopes) if use else (None, ())
        return item if isinstance(item, str) and not rest else None

    def _resolve(self, use: Use, scopes: dict[str, dict[str, Any]]) -> tuple[Any, tuple[str, ...]]:
        """Follow the path through modules and ops. Returns where it ends, and what is left."""
        if use.kind == "import":
            item = self._import(scopes["global"], *use.root)
        elif use.kind == "constant":
            item = use.root
        else:
            item = scopes.get(use.kind, {}).get(use.root, _MISSING)
        for index, name in enumerate(use.path):
            if (member := self._member(item, name)) is _MISSING:
                return item, use.path[index:]
            item = member
        return item, ()

    def _import(self, scope: dict[str, Any], name: str, names: Any, level: int) -> Any:
        try:
            module = importlib.__import__(name, scope, None, names or (), level)
        except (ImportError, TypeError, KeyError):
            self._distrust(f"imports {name}, which cannot be found")
            return _MISSING
        self._write(name)
        return module

    def _member(self, owner: Any, name: str) -> Any:
        """An attribute of a module or an op. Runs none of the user's code to get it."""
        if tracing.name_in_torch_ops(owner):
            member = getattr(owner, name, None)
            return member if tracing.name_in_torch_ops(member) else _MISSING
        if not isinstance(owner, types.ModuleType) or name in safe_names.WAYS_OUT:
            return _MISSING
        if name in vars(object) or name == "__dict__":
            return vars(owner).get(name, _MISSING)
        if not is_library(owner.__name__):
            if type(owner) is not types.ModuleType:
                self.visit(type(owner))
            return vars(owner).get(name, _MISSING)
        with warnings.catch_warnings(action="ignore"):  # It may be deprecated, and never used.
            member = getattr(owner, name, _MISSING)
        if isinstance(member, dict | list | set) and member is not sys.argv:
            self._distrust(f"uses {owner.__name__}.{name}, which changes as the process runs")
            return _MISSING
        return member

    def finish(self) -> None:
        """Follow and judge what is known only when all the code has been read."""
        followed: set[tuple[int, str]] = set()
        while wanted := [
            (owner, name)
            for owners, names in (
                (self._passed_around, self._reach.names()),
                (self._searched, self._reach.names_for_getattr()),
            )
            for owner in owners
            for name in sorted(self._names_in(owner, names))
            if (id(owner), name) not in followed
        ]:
            for owner, name in wanted:
                followed.add((id(owner), name))
                is_class = isinstance(owner, type)
                member = vars(owner)[name] if is_class else self._member(owner, name)
                if member is not _MISSING:
                    self._visit_all(name, member)
        for doubt in self._reach.doubts():
            self._distrust(doubt)
        if self._reads_environment:
            # Under a `cache_key`, a name may be put together from one of the strings and more.
            stems = tuple(each for each in self._reach.strings if len(each) > 2)
            names = (
                n for n in sorted(os.environ) if n in self._reach.strings or n.startswith(stems)
            )
            self._write([(name, os.environ[name]) for name in names])

    def _names_in(self, owner: Any, names: set[str]) -> set[str]:
        """Which attributes of a module or a class to follow."""
        if isinstance(owner, type):
            return names & _NOTES & vars(owner).keys()
        if self._reach.reads_any_name and not is_library(owner.__name__):
            return names | {name for name in vars(owner) if not name.startswith("__")}
        if self._reach.reads_any_name and not safe_names.is_safe_module(owner.__name__):
            self._distrust(f"may use anything in the module {owner.__name__}")
        return names


def _fallback(module: types.ModuleType) -> Any:
    """The user's code that answers for the attributes which the module lacks."""
    return None if is_library(module.__name__) else vars(module).get("__getattr__")


def _lookup(module: str, qualname: str) -> Any:
    return functools.reduce(
        lambda owner, name: getattr(owner, name, None), qualname.split("."), sys.modules.get(module)
    )


def _is_enum(kind: type) -> bool:
    """Python's, or one that is written in C++."""
    return isinstance(getattr(kind, "__members__", None), Mapping)


def _is_python_class(kind: type) -> bool:
    heap, immutable = 1 << 9, 1 << 8
    return kind.__flags__ & (heap | immutable) == heap


def _is_library_class(kind: type) -> bool:
    """A class made by `exec` or `make_dataclass` names a library's module, but is not in it."""
    return is_library(kind.__module__) and (
        not _is_python_class(kind) or _lookup(kind.__module__, kind.__qualname__) is kind
    )


def _has_plain_state(item: object) -> bool:
    """False for objects that keep state in C, as locks and generators do."""
    native = (
        base
        for base in type(item).__mro__
        if "__dict__" not in vars(base) and "__slots__" not in vars(base)
    )
    return isinstance(item, types.SimpleNamespace) or all(
        base is object or (base.__flags__ & (1 << 9) and hasattr(item, "__dict__"))
        for base in native
    )


def _is_filled(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
