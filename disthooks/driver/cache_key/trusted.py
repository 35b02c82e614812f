"""The parts of libraries that give the same result in every run. The key does not read their code.

A name that is missing here costs a compilation. A name that is wrongly here gives a stale result.
"""

import builtins
import fnmatch
import functools
import os
import sys
import types

from disthooks.compat import ops

_LIBRARIES = {"torch", "numpy", "sympy", "comms", "disthooks", "pybind11_builtins"}
# By module, its functions and classes. Both are given as patterns.
_TRUSTED = {
    """abc bisect collections collections.abc contextlib copy dataclasses enum fnmatch functools
    graphlib heapq itertools math numbers operator pprint re reprlib string textwrap typing
    disthooks.context disthooks.errors disthooks.graph.* disthooks.pass_base disthooks.passes.*
    torch.fx.* torch.*.fx_utils torch.*.virtualized torch.*.fake_tensor
    torch.*.pattern_matcher torch.autograd.grad_mode torch.utils.*pytree torch.utils.*contextlib
    torch.utils.*ordered_set torch.distributed.*functional_collectives""": "*",
    "builtins": """abs all any callable chr divmod format isinstance issubclass iter len max min
        next ord pow print repr round setattr sorted sum *Error *Exception *Warning""",
    "argparse types": "Namespace SimpleNamespace DynamicClassAttribute GenericAlias UnionType",
    "json": "dumps loads",
    "logging warnings": "debug info warning error warn",
    "torch*": """Size Sym[BFI]* Tensor TensorBase Tag TorchVersion dtype device finfo iinfo sym_*
        tensor is_tensor OpOverload OpOverloadPacket HigherOrderOperator select_decomp_table""",
    "torch.distributed*": "ReduceOp group get_*rank get_*ranks get_world_size is_initialized",
}
_ATEN_FUNCTIONS = "torch torch.functional torch.nn.functional torch.*.?nn torch.*.?linalg"
_TYPES = {t.__name__ for m in (builtins, types) for t in vars(m).values() if isinstance(t, type)}

# Attributes and keys that lead from a trusted object to something that the key leaves out.
UNKEYED = {
    *("__annotations__", "__builtins__", "__code__", "__dict__", "__doc__", "__getattribute__"),
    *("__globals__", "__self__", "__subclasses__", "gi_frame", "tb_frame", "data_ptr", "graph_id"),
    *("from_node", "fwd_source_fn_stack", "seq_nr", "source_fn_stack", "torch_fn"),
    *("bytes_between_hosts", "get_type_hints"),
}
# Those that tell where in the model a node came from. The key then holds that too.
SOURCES = {"source", "stack_trace", "nn_module_stack", "fwd_nn_module_stack", "custom"}
SOURCES |= {"print_readable", "python_code"}


def is_library(module: object) -> bool:
    """Whether the module of this name belongs to a library, and not to the user."""
    top = str(module).split(".")[0]
    if top in sys.stdlib_module_names:  # A user's file may shadow a standard module.
        path = getattr(sys.modules.get(top), "__file__", None)
        return path is None or path.startswith(os.path.dirname(os.__file__))
    return top in _LIBRARIES


@functools.cache
def is_trusted(module: str, name: str) -> bool:
    """For a function or a class, by the module that defines it."""
    if not is_library(module):
        return False
    if _matches(module, _ATEN_FUNCTIONS) and (op := ops.aten(name)):
        return not ops.is_unrepeatable(op)
    if module == "builtins" and name in _TYPES:
        return True
    return any(_matches(module, home) and _matches(name, names) for home, names in _TRUSTED.items())


def _matches(name: str, patterns: str) -> bool:
    """A module's C half, such as `_operator`, counts as that module."""
    return any(fnmatch.fnmatchcase(name.lstrip("_"), each) for each in patterns.split())
