"""Compiles a graph that has been through the passes already."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from comms.text import warn_once
from disthooks.compat import tracing
from disthooks.compat.private import dynamo
from disthooks.compat.private_inductor import compiler

_NO_PASSES = {"post_grad_custom_pre_pass": None, "post_grad_custom_post_pass": None}


def compile_graph(module: GraphModule) -> Callable[..., Any]:
    """Compiles the graph without hooks. If Inductor rejects it, it runs op by op."""
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    sizes = [n for each in inputs for n in (each.shape if torch.is_tensor(each) else [each])]
    dynamic = any(isinstance(n, torch.SymInt) and tracing.constant(n) is None for n in sizes)
    compiled = torch.compile(module, backend=_inductor, fullgraph=True, dynamic=dynamic)
    # Op by op, these ignore their seeds, which a backward graph may use again.
    seeded = any("inductor_lookup_seed" in str(node.target) for node in module.graph.nodes)

    def run(*arguments: Any) -> Any:
        nonlocal compiled
        try:
            return compiled(*arguments)
        except (dynamo.exc.TorchDynamoException, dynamo.exc.FailOnRecompileLimitHit) as error:
            if seeded:
                raise
            warn_once(f"a graph that fell back runs uncompiled: {str(error).splitlines()[0]}")
            compiled = module
        return module(*arguments)

    return run


def _inductor(module: GraphModule, inputs: Sequence[Any]) -> Any:
    context = contextvars.copy_context()  # as in `inductor.compile_graph`
    return context.run(compiler().compile_fx, module, inputs, config_patches=_NO_PASSES)
