"""What a hook does with objects that are known only when it runs, such as a function's arguments.

Any attribute that its code names may belong to any object that it holds. So these facts are
gathered over all of the code, and judged at the end.
"""

import logging
import pathlib
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from disthooks.compat import tracing
from disthooks.context import PassContext
from disthooks.driver.cache_key import safe_names

_CALLERS = {"map", "starmap", "partial", "reduce", "call"}  # They call what they are given.
_PATH_READERS = set(dir(pathlib.Path)) - set(dir(pathlib.PurePath))
_PATH_READERS -= {"mkdir", "replace", "touch", "write_bytes", "write_text"}  # These only write.
_PATH_READERS -= {"group"}  # In a hook, it is a collective's.
# Where a node came from, and what the model's code noted on it. Inductor's key leaves these out.
_PROVENANCE = {"nn_module_stack", "source_fn_stack", "stack_trace", "from_node", "torch_fn"}
_PROVENANCE |= {"fwd_nn_module_stack", "fwd_source_fn_stack", "custom"}
# A call of an attribute with one of these names is not a call of an op.
_METHODS = {
    name
    for kind in (PassContext, Graph, Node, torch.Tensor, logging.Logger, dict, list, set, str)
    for name in dir(kind)
    if callable(getattr(kind, name, None)) and not name.startswith("__")
}


@dataclass
class Reach:
    strings: set[str] = field(default_factory=set)
    functions: set[str] = field(default_factory=set)  # the names of the user's own
    attributes: set[str] = field(default_factory=set)  # read with a dot
    called: set[str] = field(default_factory=set)  # of those; "" for a call with no dot
    # The names that `getattr` and its like are given: constants, held strings, or anything.
    constant_names: set[str] = field(default_factory=set)
    strings_are_names: bool = False
    computes_names: bool = False
    ops: list[Any] = field(default_factory=list)  # and namespaces of ops
    called_ops: list[Any] = field(default_factory=list)
    holds_path: bool = False
    matches_patterns: bool = False

    def note_call(self, callee: Any) -> None:
        if tracing.name_in_torch_ops(callee):
            self.called_ops.append(callee)
        elif isinstance(callee, type | types.BuiltinFunctionType) and callee.__name__ in _CALLERS:
            self.called.add("")

    @property
    def reads_any_name(self) -> bool:
        return self.computes_names or bool(self.attributes & {"__dict__", "__getattribute__"})

    def names_for_getattr(self) -> set[str]:
        held = self.strings if self.strings_are_names or self.reads_any_name else set()
        return {name for dotted in self.constant_names | held for name in dotted.split(".")}

    def names(self) -> set[str]:
        formats = self.strings if self.attributes & {"format", "format_map"} else ()
        fields = (each for text in formats for each in re.findall(r"\{([^{}]*)", text))
        formatted = {name for each in fields for name in re.findall(r"\.([^\W\d]\w*)", each)}
        return self.attributes | self.names_for_getattr() | formatted

    def doubts(self) -> Iterator[str]:
        """Why the hook may give another result in the next run."""
        if self.holds_path and self.reads_any_name:
            yield "may read files (it holds a path)"
        keys = self.strings if "meta" in self.names() else set()
        for name in sorted(_PROVENANCE & (keys | self.names() & {"stack_trace"})):
            yield f"reads a node's {name}, which can change while the graph stays the same"
        for name in sorted(self.names()):
            if self.holds_path and name in _PATH_READERS:
                yield f"may read files (it uses {name!r})"
            if not safe_names.is_safe_attribute(name):
                yield f"uses .{name}, {safe_names.UNKNOWN}"
        # An op that is only a node's target does not run. Nor does one that a pattern traces.
        calls_anything = bool(self.called - _METHODS - self.functions)
        for op in self.called_ops + (self.ops if calls_anything else []):
            traced = self.matches_patterns and safe_names.is_custom_op(op)
            if not traced and not safe_names.is_safe_op(op):
                yield f"may call {tracing.name_in_torch_ops(op)}, {safe_names.UNKNOWN}"
