"""What Inductor records into CUDA graphs, and what it leaves between them."""

from typing import Any

import torch
from torch.fx import Node

from disthooks.compat import tracing
from disthooks.compat.private import OpOverload
from disthooks.compat.private_inductor import config, utils

CUT_SETTING = "torch._inductor.config.graph_partition"


def is_on() -> bool:
    """Whether CUDA graphs are on, by `mode="reduce-overhead"` or by a library's own wrapper."""
    wrapper = utils._unstable_customized_partition_wrapper.wrapper
    return bool(config.triton.cudagraphs) or wrapper is not None


def can_cut() -> bool:
    """Whether Inductor can record the rest of a graph around a node that it cannot record."""
    return bool(config.graph_partition)


def records(device: torch.device) -> bool:
    return device.type != "cpu"


def leaves_out(node: Node) -> bool:
    """Whether Inductor may keep the node out of CUDA graphs. It decides only after lowering."""
    if node.op != "call_function":
        return False
    op: Any = node.args[0] if str(node.target).startswith("auto_functionalized") else node.target
    if tracing.is_higher_order(op) and not str(op).startswith(("triton_kernel", "flex_attention")):
        return True
    if utils.is_cudagraph_unsafe_fx_node(node) or node.meta.get("unbacked_bindings"):
        return True
    if tracing.is_op(op) and _is_excluded(op):
        return True
    values = tracing.leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if config.triton.cudagraph_skip_dynamic_graphs and any(
        tracing.constant(tensor.numel()) is None for tensor in tensors
    ):
        return True
    return not all(records(tensor.device) for tensor in tensors)


def _is_excluded(op: OpOverload) -> bool:
    named = not set(utils.get_op_names(op)).isdisjoint(config.custom_should_partition_ops)
    return named or torch.Tag.cudagraph_unsafe in op.tags
