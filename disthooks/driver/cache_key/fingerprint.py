"""Hashes the code and the values that a hook can reach, for Inductor's cache key.

The walk follows the names in the user's functions, and takes the user's objects, classes and
modules whole. Whatever it cannot read, or does not find in `trusted`, makes the hook `Unkeyable`.
"""

import builtins
import collections
import contextlib
import functools
import gc
import hashlib
import importlib
import inspect
import itertools
import logging
import operator
import os
import pathlib
import re
import sys
import types
import typing
from typing import Any, NamedTuple

import numpy
import torch
import torch.distributed as dist

from comms import World
from disthooks.compat import caching, ops, tracing
from disthooks.driver.cache_key import trusted
from disthooks.driver.cache_key.names import Name, names_in

_CONSTANTS = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    type(...),
    type(NotImplemented),
)
_BY_TEXT = (
    torch.dtype, torch.device, torch.memory_format, torch.layout, numpy.generic, pathlib.PurePath,
    types.GetSetDescriptorType, types.MemberDescriptorType, type(vars(Name)["root"]), bytearray,
)  # fmt: skip
# C types that hold nothing but Python objects, which the garbage collector can list.
_WRAPPERS = (
    types.MethodType, types.MappingProxyType, types.GenericAlias, types.UnionType, property, slice,
    staticmethod, classmethod, functools.partial, type(functools.cache(abs)), operator.itemgetter,
    operator.attrgetter, operator.methodcaller,
)  # fmt: skip
_NATIVE_FUNCTIONS = (
    types.BuiltinFunctionType, types.MethodDescriptorType, types.ClassMethodDescriptorType,
    types.WrapperDescriptorType, types.MethodWrapperType,
)  # fmt: skip
# C types whose whole state is their items or their value, and their attributes.
_PLAIN = {
    object, int, float, str, list, tuple, set, frozenset, dict, torch.Size, types.SimpleNamespace,
    collections.deque, collections.defaultdict, collections.OrderedDict, typing.Generic,
}  # fmt: skip
# What Python notes on a class or a module. A hook that reads one of these gets no key.
_NOTES = re.compile(
    r"__(doc|annotat\w+|firstlineno|slotnames|builtins|loader|spec|warningregistry)__|_abc_impl"
)
_GETTERS = (getattr, hasattr, operator.attrgetter, operator.methodcaller)
_MAX_BYTES = 1 << 20  # of one tensor
_MISSING = object()


class Unkeyable(Exception):
    """Says what the hook does that no key can cover."""


class Fingerprint(NamedTuple):
    digest: str
    reads_source: bool  # whether the hook may read where in the model a node came from
    appended: int  # the length of the lists that it only appends to, which the digest leaves out


def fingerprint(item: object, vouched: bool = False, limit: int = 20_000) -> Fingerprint:
    """The fingerprint of a hook, or of the value of a `cache_key`, which is never run.

    With `vouched`, the user's `cache_key` answers for what the walk cannot read or trust.
    The walk reads at most `limit` objects, the nearest first.
    """
    try:
        return _Walk(vouched, runs=callable(item) or hasattr(item, "apply")).over(item, limit)
    except Unkeyable:
        raise
    except Exception as error:  # A user's object may raise anything, and the job must go on.
        raise Unkeyable(f"holds something that cannot be read ({error!r})") from error


class _Walk:
    def __init__(self, vouched: bool, runs: bool) -> None:
        self._vouched, self._runs = vouched, runs
        self._hash = hashlib.sha256()
        self._queue: list[Any] = []  # each object once, in the order in which it was reached
        self._places: dict[int, int] = {}  # in the queue, by the object's id
        self._strings: set[str] = set()
        self._attributes: set[str] = set()  # Any of them may be read from any object.
        self._appended = 0
        self._reads_environment = self._has_real_tensors = False
        self._custom_op = ""

    def over(self, root: object, limit: int) -> Fingerprint:
        self._add(root)
        for item in itertools.islice(self._queue, limit):
            self._visit(item)
        if len(self._queue) > limit:
            self._refuse("reaches too many objects")
        if self._reads_environment:
            self._write(sorted(pair for pair in os.environ.items() if pair[0] in self._strings))
        if self._custom_op and self._has_real_tensors:
            self._distrust(f"may run {self._custom_op} on real tensors")
        # A string may be a key of `node.meta`, or name attributes as "{0.source}" does.
        texts = (each for each in self._strings if not each.startswith("__"))
        words = self._attributes.union(*(re.split(r"[.}!:]", each) for each in texts))
        for name in sorted(words & trusted.UNKEYED):
            self._distrust(f"reads {name}, which the key leaves out")
        for name in sorted(self._attributes):
            if hasattr(torch.Tensor, name) and ops.is_unrepeatable(ops.aten(name)):
                self._distrust(f"uses .{name}, which draws random numbers")
        return Fingerprint(self._hash.hexdigest(), bool(words & trusted.SOURCES), self._appended)

    def _add(self, *items: Any) -> None:
        """Hashes constants at once, and queues other objects."""
        for item in items:
            if type(item) is tuple:  # Whether two equal tuples are one object is an accident.
                self._add(*item)
                text = f"tuple of {len(item)}"
            elif type(item) in _CONSTANTS:
                self._strings.update([item] if isinstance(item, str) else [])
                text = ascii(item)
            else:
                place = self._places.setdefault(id(item), len(self._queue))
                self._queue += [item] if place == len(self._queue) else []
                text = f"object {place}"
            self._hash.update(f"{text},".encode())
        self._hash.update(b";")

    def _write(self, *parts: object) -> None:
        """Hashes the text of values that the hook cannot use as names."""
        self._hash.update(ascii(parts).encode())

    def _refuse(self, reason: str) -> None:
        """For a value that cannot be read."""
        if not self._vouched:
            raise Unkeyable(reason)

    def _distrust(self, reason: str) -> None:
        """For code that may give another result in the next run."""
        if self._runs:
            self._refuse(reason)

    def _use_library(self, module: str, name: str) -> None:
        """Hashes a function or a class by its name alone."""
        self._write(module, name)
        if not trusted.is_trusted(module, name):
            self._distrust(f"uses {module}.{name}, which is not known to be repeatable")
        if module == "torch":
            self._has_real_tensors |= name == "tensor" or ops.is_factory(ops.aten(name))

    def _visit(self, item: Any) -> None:
        """Hashes one object, and queues those that it holds."""
        kind = type(item)
        if item is sys.stdout or item is sys.stderr:
            return
        self._write(kind.__module__, kind.__qualname__)
        self._add(None if _is_library_class(kind) else kind)
        if item is os.environ or item is os.getenv:
            self._reads_environment = True
            self._distrust("reads environment variables whose names are not constants")
        elif any(item is getter for getter in _GETTERS):
            self._distrust(f"gives {item.__name__} a name that is not a constant")
        elif item is open or item is sys.modules:
            self._distrust("reads files" if item is open else "uses sys.modules")
        elif isinstance(item, types.ModuleType) and trusted.is_library(item.__name__):
            self._write(item.__name__)
            self._distrust(f"may use anything in the module {item.__name__}")
        elif isinstance(item, type) and (_is_library_class(item) or _is_native(item)):
            if not _is_enum(item):
                return self._use_library(item.__module__, item.__name__)
            self._write(item)
        elif isinstance(item, type | types.ModuleType):
            members = (pair for pair in vars(item).items() if not _NOTES.fullmatch(pair[0]))
            self._add(item.__name__, item.__bases__ if isinstance(item, type) else (), *members)
        elif isinstance(item, types.FunctionType):
            self._function(item)
        elif isinstance(item, types.CodeType):
            self._write(item.co_code, item.co_names, item.co_varnames, item.co_exceptiontable)
            self._add(item.co_argcount, item.co_kwonlyargcount, *item.co_consts)
        elif isinstance(item, _NATIVE_FUNCTIONS):
            self._native_function(item)
        elif tracing.name_in_torch_ops(item) or tracing.is_higher_order(item):
            self._op(item)
        elif isinstance(item, _WRAPPERS):
            self._add(*(each for each in gc.get_referents(item) if each is not kind))
            if isinstance(item, operator.attrgetter | operator.methodcaller):
                self._attributes.update(re.findall(r"\w+", repr(item)))
        elif _is_library_class(kind) and (isinstance(item, _BY_TEXT) or _is_enum(kind)):
            self._write(item)
            if isinstance(item, pathlib.Path):
                self._distrust("may read files (it holds a path)")
        elif isinstance(item, re.Pattern):
            self._write(item.pattern, item.flags)
        elif isinstance(item, logging.Logger):
            self._write(item.name, item.getEffectiveLevel())
        elif isinstance(item, dist.ProcessGroup):
            self._write(item.group_name, item.name())
        elif isinstance(item, dist.DeviceMesh):
            self._add(repr(item), *item.get_all_groups())
        elif isinstance(item, World):
            self._write(item, item.local_rank)
        elif isinstance(item, torch.Tensor | numpy.ndarray):
            self._array(item)
        else:
            self._instance(item)

    def _instance(self, item: Any) -> None:
        kind = type(item)
        if isinstance(item, dict):
            self._add(*item.items(), getattr(item, "default_factory", None))
        elif isinstance(item, set | frozenset):
            self._add(*sorted(item, key=repr))
        elif isinstance(item, list | tuple | collections.deque):
            self._add(*item)
        elif base := next((each for each in (int, float, str) if isinstance(item, each)), None):
            self._add(base.__getnewargs__(item))
        hidden = [each for each in kind.__mro__ if _is_native(each) and each not in _PLAIN]
        if hidden or isinstance(item, torch.fx.Node | torch.fx.Graph):
            return self._refuse(f"holds a {kind.__name__}, whose state cannot be read")
        if _is_library_class(kind) and kind not in _PLAIN and not isinstance(item, tuple):
            self._use_library(kind.__module__, kind.__name__)
        state: Any = object.__getstate__(item)  # copies of its `__dict__` and of its slots
        for part in state if isinstance(state, tuple) else [state]:
            self._add(*(part or {}).items())

    def _array(self, item: Any) -> None:
        is_plain = type(item) in (torch.Tensor, torch.nn.Parameter, numpy.ndarray)
        is_odd = torch.is_tensor(item) and (item.is_meta or item.layout != torch.strided)
        if not is_plain or is_odd or item.nbytes > _MAX_BYTES:
            return self._refuse("holds a large or unusual tensor")
        self._has_real_tensors = True
        if isinstance(item, numpy.ndarray):
            return self._add(str(item.dtype), item.shape, tuple(item.ravel().tolist()))
        self._write(item.dtype, item.device, item.shape, item.stride())
        self._hash.update(caching.bytes_of(item))
        self._add(item.requires_grad, item.grad if item.is_leaf else None, vars(item))

    def _op(self, op: object) -> None:
        self._write(str(op))
        self._has_real_tensors |= ops.is_factory(op)
        self._custom_op = str(op) if ops.is_custom(op) else self._custom_op
        if ops.is_unrepeatable(op) or (ops.is_custom(op) and ops.runs_on_fake_tensors(op)):
            self._distrust(f"may run {op}, which is not known to be repeatable")

    def _native_function(self, function: Any) -> None:
        if module := getattr(function, "__module__", None):
            return self._use_library(module, function.__name__)
        self._attributes.add(function.__name__)  # It is a method.
        self._add(function.__name__, getattr(function, "__self__", None))
        self._add(getattr(function, "__objclass__", None))

    def _function(self, function: types.FunctionType) -> None:
        code, home = function.__code__, function.__globals__.get("__name__")
        closure = {}
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                closure[variable] = cell.cell_contents
        if trusted.is_library(home) and code.co_filename != "<string>":
            self._use_library(str(home), code.co_qualname.split(".")[0])
            self._attributes.add(code.co_name)
            self._write(code.co_qualname)
            if code.co_flags & inspect.CO_NESTED:  # It may be a wrapper around the user's code.
                self._add(*closure.values(), function.__defaults__)
            return
        self._add(function.__qualname__, code, function.__defaults__, function.__kwdefaults__)
        self._add(*vars(function).items())
        scopes = {"global": vars(builtins) | function.__globals__, "closure": closure}
        for name in names_in(code):
            # A string's hash differs between runs, but no more than the order of a set does.
            if name.scope != "constant" and (code.co_name, name.root) != ("__hash__", "hash"):
                self._name(name, scopes)

    def _name(self, name: Name, scopes: dict[str, dict[str, Any]]) -> None:
        """Adds a name's value. A few calls are safe with a constant argument, and only then."""
        item, rest = _resolve(name, scopes)
        self._write(name.root)
        self._attributes.update(rest)
        given = [_resolve(each, scopes) for each in name.arguments]
        texts = [each if type(each) is str and not more else None for each, more in given]
        first, second, *_ = *texts, None, None
        if "meta" in rest and not (first and rest[rest.index("meta") + 1 :] in ((), ("get",))):
            self._attributes.add("source")  # It may read any key.
        if (item is getattr or item is hasattr) and second:
            self._attributes.update([second, "source"] if second == "meta" else [second])
        elif item is getattr and given and type(given[0][0]) is types.ModuleType:
            pass  # The module is hashed whole.
        elif item is operator.attrgetter and first and all(texts):
            self._attributes.update(re.findall(r"\w+", str(texts)))
        elif (item is os.environ or item is os.getenv) and rest in ((), ("get",)) and first:
            self._reads_environment = True
        elif type(item) is list and rest in (("append",), ("extend",)):
            self._appended += len(item)
        elif item is not _MISSING and not (item is open and second in ("a", "w")):
            self._add(item)


def _resolve(name: Name, scopes: dict[str, dict[str, Any]]) -> tuple[Any, tuple[str, ...]]:
    """Follows a dotted name through modules. Returns where that ends, and the other attributes."""
    item: Any = name.root
    if name.scope == "import":
        module, fromlist, level = name.root
        item = importlib.__import__(module, scopes["global"], None, fromlist or (), level)
    elif name.scope != "constant":
        item = scopes[name.scope].get(name.root, _MISSING) if name.scope in scopes else _MISSING
    for place, attribute in enumerate(name.attributes):
        member = _MISSING
        if isinstance(item, types.ModuleType) and trusted.is_library(item.__name__):
            member = getattr(item, attribute, _MISSING)
        elif type(item) is types.ModuleType:
            member = vars(item).get(attribute, _MISSING)
        if member is _MISSING:
            return item, name.attributes[place:]
        item = member
    return item, ()


def _is_enum(kind: type) -> bool:
    """Whether it is an enum, of Python or of C++."""
    return hasattr(kind, "__members__")


def _is_native(kind: type) -> bool:
    """Whether the class is written in C."""
    heap, immutable = 1 << 9, 1 << 8
    makes = vars(kind).get("__new__")
    return kind.__flags__ & (heap | immutable) != heap or getattr(makes, "__self__", None) is kind


def _is_library_class(kind: type) -> bool:
    """A class made by `exec` or `make_dataclass` names a library's module, but is not in it."""
    home = sys.modules.get(kind.__module__)
    outermost, nested, _ = kind.__qualname__.partition(".")
    found = getattr(home, outermost, None)
    is_there = home is None or found is kind or bool(nested and found)
    return trusted.is_library(kind.__module__) and (is_there or _is_native(kind))
