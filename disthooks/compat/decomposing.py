"""Breaks a function of tensors down to the ops that a post-grad graph may hold."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx

from disthooks.compat import tracing
from disthooks.compat.private import enable_python_dispatcher
from disthooks.compat.private_inductor import (
    V,
    lowerings,
    replace_random_passes,
    select_decomp_table,
)


def is_final(target: Any) -> bool:
    """Whether Inductor takes a call of it as it is, rather than decomposing it earlier."""
    if tracing.is_op(target):
        is_random = torch.Tag.nondeterministic_seeded in target.tags
        return not is_random and (target in lowerings or target not in select_decomp_table())
    on_sizes = getattr(target, "__name__", "").startswith("sym_")
    return on_sizes or tracing.is_higher_order(target)


def decomposed(function: Callable[..., Any], fakes: Sequence[Any], within: Graph) -> Graph:
    """The graph of `function(*fakes)`, where those are values of the graph `within`."""
    mode = tracing.fake_mode_of(within) or tracing.new_fake_mode()
    # The caller runs each op again, and only then are its data-dependent sizes real.
    shapes = mode.shape_env
    trial = shapes.ignore_fresh_unbacked_symbols() if shapes else contextlib.nullcontext()
    with mode, trial, enable_python_dispatcher(), torch.no_grad():
        module = make_fx(function, select_decomp_table())(*fakes)
        if any(tracing.mutates(node.target) for node in module.graph.nodes):
            # Writes to its own tensors become pure ops. One to an argument stays.
            module = make_fx(torch.func.functionalize(function), select_decomp_table())(*fakes)
        with V.set_fake_mode(mode):  # Inductor has already done this for the rest of the graph.
            replace_random_passes(module)
    graph: Graph = module.graph
    graph.eliminate_dead_code()
    return graph
