"""What our cache key needs from the compiler."""

import weakref
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from disthooks.compat import private, tracing
from disthooks.compat.private_inductor import compiler

_sources: weakref.WeakKeyDictionary[Any, list[str] | None] = weakref.WeakKeyDictionary()


def folder() -> Path:
    """The folder of Inductor's cache."""
    return Path(compiler().cache_dir())


def bytes_of(tensor: torch.Tensor) -> bytes:
    """A real tensor's values, even while the compiler has a fake mode on."""
    with tracing.unobserved():
        flat = tensor.detach().flatten().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return flat.view(torch.uint8).numpy().tobytes()


def sources() -> list[str] | None:
    """Where in the model each node of the graph being compiled came from. None if that is unknown.

    It is noted with the forward graph, because Dynamo's graph is gone when the backward compiles.
    """
    if (compilation := tracing.compilation()) is None:
        return None
    if compilation not in _sources and tracing.phase() != "backward":
        _sources[compilation] = _traced_sources()
    return _sources.get(compilation)


def _traced_sources() -> list[str] | None:
    try:
        output = private.InstructionTranslator.current_tx().output
    except AttributeError:  # Dynamo is not what compiles.
        return None
    bodies = (each.graph for each in output.nn_modules.values() if isinstance(each, GraphModule))
    metas = (node.meta for graph in (output.graph, *bodies) for node in graph.nodes)
    return [
        f"{meta.get('stack_trace')} {[*meta.get('nn_module_stack', {}).values()]} "
        f"{meta.get('custom')}"
        for meta in metas
    ]
