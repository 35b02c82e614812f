"""A digest of all that a hook's behaviour can depend on, for Inductor's cache key."""

import collections
import datetime
import dis
import enum
import functools
import hashlib
import importlib
import importlib.util
import io
import logging
import os
import pathlib
import random
import re
import sys
import types
from typing import Any

import numpy
import torch
import torch.distributed as dist

from comms import World
from disthooks.compat import tracing

# Their versions are in Inductor's key, or ours.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "sympy", "comms", "disthooks"}
_BY_REPR = (
    type(None), bool, int, float, complex, str, bytes, bytearray, range, slice, type(...),
    enum.Enum, pathlib.PurePath, datetime.timedelta, re.Pattern, numpy.generic, numpy.dtype,
    torch.dtype, torch.device, torch.memory_format, torch.layout, dist.DeviceMesh, World,
)  # fmt: skip
_INERT = (logging.Logger, io.IOBase, types.GetSetDescriptorType, types.MemberDescriptorType)
_READING = {"read", "readline", "readlines", "read_text", "read_bytes", "load", "safe_load"}
_READING |= {"exists", "isfile", "is_file", "listdir", "iterdir", "glob", "stat"}
_WRITE_MODES = ("w", "a", "x", "wb", "ab")
_OPAQUE = {"eval", "exec", "globals", "__import__", "import_module", "input"}
_UNREPEATABLE = {"random", "secrets", "uuid", "socket", "subprocess"}
_MAX_OBJECTS = 20_000
_MAX_ARRAY_BYTES = 1 << 20


class Unkeyable(Exception):
    """Says what the hook does that no key can cover."""


def fingerprint(hook: object, vouched: bool = False) -> str:
    """With `vouched`, the user's `cache_key` answers for whatever cannot be followed."""
    walk = _Walk(vouched)
    try:
        walk.visit(hook)
        walk.finish()
    except RecursionError:
        raise Unkeyable("holds objects that are nested too deeply") from None
    return walk.hash.hexdigest()


@functools.cache
def own_fingerprint() -> str:
    """Of this library, whose code shapes every graph."""
    root = pathlib.Path(__file__).parents[1]
    files = sorted(path for name in ("comms", "disthooks") for path in (root / name).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _is_library(module: str | None) -> bool:
    top = (module or "builtins").split(".")[0]
    if top in sys.stdlib_module_names:  # A user's file may shadow a standard module.
        path = getattr(sys.modules.get(top), "__file__", None)
        return path is None or path.startswith(os.path.dirname(os.__file__))
    return top in _LIBRARIES


class _Walk:
    def __init__(self, vouched: bool) -> None:
        self.hash = hashlib.sha256()
        self._vouched = vouched
        self._seen: dict[int, tuple[int, object]] = {}  # holds the object, so its id stays its own
        self._words: set[str] = set()  # every name and string met; any may name an attribute
        self._modules: list[types.ModuleType] = []

    def _write(self, *parts: object) -> None:
        self.hash.update(repr(parts).encode(errors="backslashreplace"))

    def _refuse(self, reason: str) -> None:
        if not self._vouched:
            raise Unkeyable(reason)

    def visit(self, item: Any) -> None:
        if isinstance(item, _BY_REPR):
            self._write(
                type(item).__name__,
                (item.pattern, item.flags) if isinstance(item, re.Pattern) else item,
            )
            if isinstance(item, str):
                self._words.add(item)
        elif type(item) in (tuple, frozenset):  # Whether two are one object is an accident.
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
        self._write(kind.__module__, kind.__qualname__)
        if item is os.environ:
            self._words.add("environ")
        elif isinstance(item, types.ModuleType):
            self._module(item)
        elif isinstance(item, types.FunctionType):
            self._function(item)
        elif isinstance(item, type):
            self._class(item)
        elif isinstance(item, types.MethodType):
            self._visit_all(item.__func__, item.__self__)
        elif isinstance(item, types.BuiltinFunctionType):
            self._words.add(item.__name__)
            self._visit_all(item.__qualname__, item.__self__)
        elif isinstance(item, functools.partial):
            self._visit_all(item.func, item.args, item.keywords)
        elif isinstance(item, property):
            self._visit_all(item.fget, item.fset)
        elif isinstance(item, functools.cached_property):
            self.visit(item.func)
        elif (name := tracing.name_in_torch_ops(item)) is not None:
            self._write(name)
        elif kind.__module__ in ("typing", "operator"):
            self._write(str(item))
        elif isinstance(item, dist.ProcessGroup):
            self._write(item.group_name)
        elif isinstance(item, torch.Tensor | numpy.ndarray):
            self._array(item)
        elif (
            isinstance(item, io.IOBase)
            and item.closed is False
            and item.readable()
            and not item.writable()
        ):
            self._refuse("holds a file that is open for reading")
        elif isinstance(item, random.Random):
            self._refuse("holds a random number generator")
        elif not isinstance(item, _INERT):
            self._instance(item)

    def _instance(self, item: Any) -> None:
        kind = type(item)
        if not _is_library(kind.__module__):
            self.visit(kind)
        if isinstance(item, dict | types.MappingProxyType):
            self._visit_all(*item.items(), getattr(item, "default_factory", None))
        elif isinstance(item, list | tuple | collections.deque):
            self._visit_all(*item)
        elif isinstance(item, set | frozenset):
            self._visit_all(*sorted(item, key=lambda each: fingerprint(each, self._vouched)))
        elif isinstance(item, staticmethod | classmethod) or hasattr(item, "cache_info"):
            return self.visit(item.__wrapped__)
        elif isinstance(item, torch.fx.Node | torch.fx.Graph) or not _has_plain_state(item):
            return self._refuse(f"holds a {kind.__name__}, whose state cannot be read")
        slots = [name for base in kind.__mro__ for name in getattr(base, "__slots__", ())]
        state = {name: getattr(item, name, None) for name in slots if not name.startswith("__")}
        self._visit_all(*(state | getattr(item, "__dict__", {})).items())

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
        self._write(module.__name__)
        if not _is_library(module.__name__):
            self._modules.append(module)
        elif module.__name__ in _UNREPEATABLE:
            self._refuse(f"uses the module {module.__name__}")

    def _class(self, kind: type) -> None:
        self._write(kind.__module__, kind.__qualname__)
        if not _is_library(kind.__module__):
            members = [
                (name, member)
                for name, member in vars(kind).items()
                if name != "_abc_impl" and (callable(member) or not name.startswith("__"))
            ]
            self._visit_all(*kind.__bases__, *members)

    def _function(self, function: types.FunctionType) -> None:
        cells = [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
        if _is_library(function.__globals__.get("__name__")):
            # It may be a decorator's wrapper around the user's code.
            self._words.add(function.__name__)
            wrapped = [cell for cell in cells if not _is_library(getattr(cell, "__module__", None))]
            wrapped += [vars(function).get(name) for name in ("__wrapped__", "registry")]
            return self._visit_all(function.__module__, function.__qualname__, *wrapped)
        self._visit_all(function.__defaults__, function.__kwdefaults__, vars(function), *cells)
        self._code(function.__code__, function.__globals__)

    def _code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        self._write(
            code.co_code, code.co_names, code.co_varnames, code.co_argcount, code.co_exceptiontable
        )
        self._words.update(code.co_names)
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                self._code(constant, scope)
            else:
                self.visit(constant)
        instructions = list(dis.get_instructions(code))
        for index, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                if name in scope:
                    self.visit(scope[name])
                elif name in _OPAQUE:
                    self._refuse(f"calls {name}()")
            elif instruction.opname == "IMPORT_NAME":
                level, names = (each.argval for each in instructions[index - 2 : index])
                self._import(name, scope, names, level)
        lines = [(each.positions and each.positions.lineno, each) for each in instructions]
        writing = {
            n for n, each in lines if each.opname == "LOAD_CONST" and each.argval in _WRITE_MODES
        }
        if any(
            e.argval == "open" and e.opname != "LOAD_CONST" and n not in writing for n, e in lines
        ):
            self._refuse("reads files")

    def _import(self, name: str, scope: dict[str, Any], names: Any, level: Any) -> None:
        try:
            self.visit(importlib.__import__(name, scope, None, names or (), level))
        except (ImportError, TypeError):
            self._refuse(f"imports {name}, which cannot be found")
        self._words.update(name.split("."))

    def finish(self) -> None:
        """Follow the attributes of the user's modules that any of the code might name."""
        followed: set[tuple[str, str]] = set()
        while wanted := [
            (module, name)
            for module in self._modules
            for name in sorted(vars(module))
            if (module.__name__, name) not in followed
            and (
                name in self._words
                or (self._words & {"getattr", "vars"} and not name.startswith("__"))
            )
        ]:
            for module, name in wanted:
                followed.add((module.__name__, name))
                self._visit_all(name, vars(module)[name])
        self._outside_inputs()

    def _outside_inputs(self) -> None:
        if used := sorted(self._words & _READING):
            self._refuse(f"may read files (it uses {used[0]!r})")
        if "import_module" in self._words:
            self._refuse("imports modules by name")
        if "argv" in self._words:
            self._write(sys.argv)
        if self._words & {"environ", "getenv"}:
            # A variable's name may be put together from a string of the hook's and more.
            stems = tuple(word for word in self._words if len(word) > 2)
            names = (n for n in sorted(os.environ) if n in self._words or n.startswith(stems))
            self._write([(name, os.environ[name]) for name in names])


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
