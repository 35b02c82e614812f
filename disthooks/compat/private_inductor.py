"""Inductor's modules. They load slowly, and a model that is not compiled needs none of them."""

# ruff: noqa: F401

import importlib
from types import ModuleType

from torch._inductor import config, custom_graph_pass, ir, pattern_matcher, utils
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.replace_random import replace_random_passes
from torch._inductor.lowering import lowerings, register_lowering
from torch._inductor.virtualized import V

from disthooks.compat import COMPILER_MODULE


def compiler() -> ModuleType:
    """Slower still, so it loads with the first graph."""
    return importlib.import_module(COMPILER_MODULE)
