"""Decides how Inductor emits the `comms` ops: in which order, and over which inputs' memory."""

import functools
import json
from collections import Counter
from typing import Any
from urllib.parse import quote

import torch
from torch.fx import Node

from comms.dispatch import ops, state_ops
from comms.training.shards.ops import KEPT
from disthooks.compat import codegen
from disthooks.compat.tracing import ENTRY

aten = torch.ops.aten
_VIEWS = {
    aten.permute.default,
    aten.reshape.default,
    aten.view.default,
    aten.squeeze.dim,
    aten.unsqueeze.default,
}
# Ops whose lowering never hands back an input, as some do when they have nothing to do.
_FRESH = {
    *(op.default for op in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.index_put)),
    *(op.Tensor for op in (aten.add, aten.sub, aten.mul)),
    aten.sum.dim_IntList,
    aten._unsafe_masked_index_put_accumulate.default,  # an embedding's gradient
}


def _lower(op: Any, node: Node, arguments: dict[str, Any]) -> Any:
    _wrap_generated_code(node.graph.output_node().meta.get(ENTRY))
    sources: Any = node.args[0] if "inputs" in arguments else []
    # The dispatcher resolves these bits. Neither Inductor's copy nor a direct call would.
    lazy = any(each.meta["val"].is_conj() or each.meta["val"].is_neg() for each in sources)
    if sources and not lazy:
        arguments["inputs"] = list(map(codegen.contiguous_buffer, arguments["inputs"]))
    direct, donated = codegen.is_python() and not lazy, {}
    if direct and op in (ops.BLOCKING["all_reduce"], ops.START["all_reduce"]):
        donated = _spare_buffers(sources, arguments["inputs"])
        arguments["spec"] += f",donated={sum(1 << index for index in donated)}"
    if direct and "after" in arguments:
        arguments["after"] = []  # The edges below give the order, without keeping tensors alive.
    if codegen.is_cpp_wrapper():
        if torch.__version__ < "2.12":  # It cannot pass an optional list.
            raise RuntimeError("with hooks, cpp_wrapper needs torch 2.12 or later: turn it off")
        if "plan" in arguments:  # Strings go into the C++ unescaped.
            arguments["plan"] = quote(arguments["plan"])
    kernel, result = codegen.call(op, arguments, ".direct" if direct else "")
    if donated:
        codegen.drop_after(kernel, list(donated.values()))
    if op is not ops.GRADIENT:  # Otherwise the scheduler reorders for memory, and undoes overlap.
        codegen.keep_order_with_library_calls(kernel)
    return result


def _wrap_generated_code(entry: dict[str, Any] | None) -> None:
    """Has the generated module pass its `call` through the graph's wrapper, cached or not."""
    if not (entry and (entry["counts"] or entry["slots"])):
        return

    def last_lines(layouts: list[dict[str, list[int]]]) -> str:
        text = json.dumps({**entry, "layouts": layouts if entry["source"] else []})
        return f"\nimport {entry['wrapper']}\ncall = {entry['wrapper']}.wrap(call, {text!r})\n"

    if codegen.append_to_module(last_lines) and (entry["slots"] or entry["scatters"]):
        codegen.forbid_recording_all_of_call("data_parallel needs graph_partition")


def _spare_buffers(sources: list[Node], buffers: list[Any]) -> dict[int, Any]:
    """The input buffers that nothing else reads, by their place among the inputs.

    A result written over its input, still in the cache, costs half of what a fresh one does.
    """
    uses = Counter(sources)
    return {
        index: buffer
        for index, (source, buffer) in enumerate(zip(sources, buffers, strict=True))
        if codegen.has_own_memory(buffer) and uses[source] == 1 and _is_private(source)
    }


def _is_private(node: Node) -> bool:
    """Whether the node, through views, is the only reader of freshly computed memory."""
    while sum(user.target is not aten.sym_size.int for user in node.users) == 1:
        if node.target not in _VIEWS:
            return node.target in _FRESH
        node = node.all_input_nodes[0]
    return False


def _lower_state(op: Any, node: Node, arguments: dict[str, Any]) -> Any:
    _wrap_generated_code(node.graph.output_node().meta.get(ENTRY))
    return codegen.call(op, arguments, "")[1]


def _lower_kept(node: Node, arguments: dict[str, Any]) -> Any:
    """Keeps the read in its place, so that the work before it hides its gather."""
    if codegen.is_cpp_wrapper():
        arguments["layout"] = quote(arguments["layout"])
    kernel, result = codegen.call(KEPT, arguments, ".direct" if codegen.is_python() else "")
    codegen.never_overwrite(kernel, result)
    codegen.keep_order_with_library_calls(kernel)
    return result


codegen.register(KEPT, _lower_kept)
for _op in (state_ops.READ, state_ops.WRITE):
    codegen.register(_op, functools.partial(_lower_state, _op))
for _op in (ops.CHECK, ops.WAIT, ops.GRADIENT, *ops.BLOCKING.values(), *ops.START.values()):
    codegen.register(_op, functools.partial(_lower, _op))
