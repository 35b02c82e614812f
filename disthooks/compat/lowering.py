"""Teaches Inductor to emit the `comms` ops exactly where the graph has them."""

import itertools
from typing import Any

from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch._inductor.virtualized import V
from torch.utils import _pytree

from comms import gradients, ops


def _lower(op: Any, pinned: bool) -> None:
    names = [argument.name for argument in op._schema.arguments]

    def lowering(*positional: Any) -> Any:
        arguments = dict(zip(names, positional, strict=True))
        if "inputs" in arguments:
            arguments["inputs"] = list(map(ir.ExternKernel.require_contiguous, arguments["inputs"]))
        if "after" in arguments:  # `_pin` gives the order, without keeping tensors alive.
            arguments["after"] = []
        first_new = len(V.graph.operations)
        result = ir.FallbackKernel.create(op, *arguments.values())
        created = V.graph.operations[first_new:]
        kernel = next(each for each in created if getattr(each, "op_overload", None) is op)
        if not V.graph.cpp_wrapper and not V.graph.fx_wrapper:
            kernel.python_kernel_name += ".direct"
        if pinned:
            _pin(kernel)
        return _pytree.tree_map_only(ir.IRNode, ir.TensorBox.create, result)

    register_lowering(op, type_promotion_kind=None)(lowering)


def _pin(kernel: Any) -> None:
    """Keep the matmuls and other library calls since the last `comms` op between the two.

    Otherwise the scheduler reorders for memory, and undoes the overlap. Pointwise work stays free
    to move and fuse. These are the edges that `control_deps` adds, without its wrapping of nodes.
    """
    graph = V.graph
    previous, start = getattr(graph, "_disthooks_last", (None, 0))
    between = [
        operation
        for operation in itertools.takewhile(lambda o: o is not kernel, graph.operations[start:])
        if isinstance(operation, ir.ExternKernel | ir.TemplateBuffer)
        and not isinstance(operation, ir.MultiOutput)
    ]
    edges = graph.additional_buffer_deps
    for operation in between:
        edges[kernel.get_operation_name()].update(b.get_name() for b in operation.get_outputs())
    if previous is not None:
        for operation in (*between, kernel):
            edges[operation.get_operation_name()].add(previous.get_name())
    graph._disthooks_last = (kernel, len(graph.operations))


for _op in (ops.CHECK, ops.WAIT, *ops.RUN.values(), *ops.START.values()):
    _lower(_op, pinned=True)
for _op in (gradients.ADD_ACCUMULATED, gradients.MARK_AVERAGED):
    _lower(_op, pinned=False)
