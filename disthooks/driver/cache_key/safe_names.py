"""The parts of libraries that give the same result in every run, given the same arguments.

The cache key reads the user's code, but takes a library's on trust. So it trusts only what is
listed here. A name that is missing costs a compilation; a name that is wrongly here gives a stale
result.
"""

import builtins
import fnmatch
import functools
import os
import sys
import types
from typing import Any

import torch

from disthooks.compat import tracing

UNKNOWN = "which is not known to be repeatable"

# Their versions are in Inductor's key, or ours.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "sympy", "comms", "disthooks"}

# All that these modules define is safe. Modules are given as patterns.
_MODULES = """
    abc bisect cmath collections collections.abc contextlib copy dataclasses enum fnmatch fractions
    functools graphlib hashlib heapq itertools math numbers operator pprint re reprlib string struct
    textwrap typing weakref
    comms comms.* disthooks disthooks.*
    sympy.core.add sympy.core.basic sympy.core.expr sympy.core.mul sympy.core.numbers
    sympy.core.relational sympy.core.symbol sympy.functions.*
    torch.fx torch.fx.* torch.autograd.grad_mode torch.*.pattern_matcher torch.*.fx_utils
    torch.*.virtualized torch.*.fake_tensor torch.utils.*pytree torch.utils.*contextlib
    torch.utils.*ordered_set torch.distributed.*functional_collectives
"""

_NAMES = {
    "builtins": """
        abs all any ascii bin callable chr delattr dir divmod format getattr hasattr hex isinstance
        issubclass iter len max min next oct ord pow print repr round setattr sorted sum vars
    """,
    "argparse": "Namespace",
    "datetime": "timedelta",
    "json": "dumps loads",
    "logging": "Logger basicConfig critical debug error exception getLogger info log warning",
    "pathlib*": "PurePath PurePosixPath",
    "posixpath": "basename dirname join normpath split splitext",
    "statistics": "fmean mean median",
    "time": "sleep",
    "types": "DynamicClassAttribute GenericAlias SimpleNamespace UnionType",
    "warnings": "warn",
    "numpy": """
        all allclose any arange argmax argmin argsort array array_equal array_split asarray clip
        concatenate cumprod cumsum diff dot dtype finfo full iinfo linspace max mean median min
        ndarray ones prod reshape round searchsorted sort stack sum unique where zeros
    """,
    "torch": """
        Size SymBool SymFloat SymInt Tensor as_tensor device dtype finfo from_numpy iinfo is_tensor
        layout memory_format sym_float sym_int sym_ite sym_max sym_min sym_not tensor
    """,
    "torch.*": """
        HigherOrderOperator Module OpOverload OpOverloadPacket Parameter detect_fake_mode
        select_decomp_table
    """,
    "torch.distributed*": """
        DeviceMesh ProcessGroup ReduceOp get_global_rank get_group_rank get_process_group_ranks
        get_rank get_world_size group is_available is_initialized
    """,
}

# Here a function with the name of an ATen op is that op.
_ATEN_FRONTS = "torch torch.functional torch.nn.functional torch.*.?nn torch.*.?linalg"
_OP_NAMESPACES = {"aten", "prims", "higher_order", "comms", *tracing.COLLECTIVE_NAMESPACES}

# Attributes that lead from a safe object to the interpreter's state, or to an address.
WAYS_OUT = {"__builtins__", "__globals__", "__loader__", "__spec__", "__subclasses__"}
WAYS_OUT |= {"__self__", "gi_frame", "tb_frame", "ctypes", "data_ptr"}


def is_library(module: object) -> bool:
    """Whether the module of this name is one whose code the key does not read."""
    top = module.split(".")[0] if isinstance(module, str) else ""
    if top in sys.stdlib_module_names:  # A user's file may shadow a standard module.
        path = getattr(sys.modules.get(top), "__file__", None)
        return path is None or path.startswith(os.path.dirname(os.__file__))
    return top in _LIBRARIES


def is_safe_module(module: str) -> bool:
    return is_library(module) and _matches(module, _MODULES)


def has_safe_names(module: str) -> bool:
    return _matches(module, " ".join([_MODULES, *_NAMES]))


@functools.cache
def is_safe(module: str, name: str) -> bool:
    """For a function or a class, by the module that defines it."""
    if not is_library(module):
        return False
    if module == "builtins" and name in _built_in_types():
        return True
    if _matches(module, _ATEN_FRONTS) and (op := aten_op(name)):
        return is_safe_op(op)
    return is_safe_module(module) or any(
        _matches(module, home) and name in names.split() for home, names in _NAMES.items()
    )


def is_safe_attribute(name: str) -> bool:
    """For an attribute of an object whose type is not known, and so may be a tensor."""
    op = aten_op(name) if hasattr(torch.Tensor, name) else None
    return name not in WAYS_OUT and (op is None or is_safe_op(op))


def is_safe_op(op: object) -> bool:
    """Whether it may be called for real. Any op may be named in a graph."""
    if isinstance(op, types.ModuleType):  # a whole namespace of them
        return False
    return not is_custom_op(op) and not any(
        torch.Tag.nondeterministic_seeded in each.tags or "from_file" in str(each)
        for each in _overloads(op)
    )


def is_custom_op(op: object) -> bool:
    name = (tracing.name_in_torch_ops(op) or "").removeprefix("torch.ops.")
    return not tracing.is_higher_order(op) and name.split(".")[0] not in _OP_NAMESPACES


def aten_op(name: str) -> object | None:
    op = getattr(torch.ops.aten, name, None)
    return op if tracing.name_in_torch_ops(op) else None


def _overloads(op: object) -> list[Any]:
    packet = getattr(op, "overloadpacket", op)
    return [getattr(packet, name) for name in getattr(packet, "overloads", list)()]


def _matches(module: str, patterns: str) -> bool:
    """A standard module's C half, such as `_operator`, counts as that module."""
    return any(fnmatch.fnmatchcase(module.lstrip("_"), each) for each in patterns.split())


def _built_in_types() -> set[str]:
    found = (*vars(builtins).values(), *vars(types).values())
    return {each.__name__ for each in found if isinstance(each, type)}
