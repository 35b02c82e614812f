"""Teaches Inductor to emit the `comms` ops exactly where the graph has them."""

import itertools
import json
from collections import Counter
from typing import Any
from urllib.parse import quote

import torch
from torch.fx import Node

from comms.dispatch import ops
from disthooks.compat.private import pytree
from disthooks.compat.private_inductor import V, config, ir, register_lowering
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


def _lower(op: Any, pinned: bool) -> None:
    names = [argument.name for argument in op._schema.arguments]

    def lowering(*positional: Any) -> Any:
        _wrap_generated_code()
        arguments = dict(zip(names, positional, strict=True))
        # The dispatcher resolves such a bit. Neither Inductor's copy nor a direct call would.
        lazy = "inputs" in arguments and any(map(_has_lazy_bit, V.graph.current_node.args[0]))  # type: ignore[arg-type]
        if "inputs" in arguments and not lazy:
            arguments["inputs"] = list(map(_contiguous_buffer, arguments["inputs"]))
        direct = not (V.graph.cpp_wrapper or V.graph.fx_wrapper or lazy)
        donated = {}
        if direct and op in (ops.BLOCKING["all_reduce"], ops.START["all_reduce"]):
            donated = _spare_buffers(arguments["inputs"])
            arguments["spec"] += f",donated={sum(1 << index for index in donated)}"
        if direct and "after" in arguments:
            arguments["after"] = []  # `_pin` gives the order, without keeping tensors alive.
        if V.graph.cpp_wrapper and not V.graph.aot_mode:
            _prepare_for_cpp(arguments)
        first_new = len(V.graph.operations)
        result = ir.FallbackKernel.create(op, *arguments.values())
        created = V.graph.operations[first_new:]
        kernel: Any = next(each for each in created if getattr(each, "op_overload", None) is op)
        if direct:
            kernel.python_kernel_name += ".direct"
        elif V.graph.cpp_wrapper and isinstance(result, list) and len(result) == 1:
            _unpack_as_list(kernel)
        if donated:
            _give_up(kernel, list(donated.values()))
        if op is ops.CHECK:  # All calls share its ticket.
            V.graph.never_reuse_buffers.add(result.get_name())
        if pinned:
            _pin(kernel)
        return pytree.tree_map_only(ir.IRNode, ir.TensorBox.create, result)

    register_lowering(op, type_promotion_kind=None)(lowering)


def _contiguous_buffer(value: Any) -> Any:
    """`require_contiguous` alone leaves a tensor of one value as a formula, with no buffer."""
    return ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(value))


def _has_lazy_bit(node: Node) -> bool:
    return bool(node.meta["val"].is_conj() or node.meta["val"].is_neg())


def _wrap_generated_code() -> None:
    """Has the generated module pass its `call` through the graph's wrapper, cached or not."""
    graph: Any = V.graph
    description = graph.current_node.graph.output_node().meta.get(ENTRY)
    needed = description and (description["counts"] or description["slots"])
    if not needed or "codegen" in vars(graph) or graph.aot_mode or graph.fx_wrapper:
        return
    if description["slots"] and not config.graph_partition:  # All of `call` would be recorded.
        graph.disable_cudagraphs_reason = "data_parallel needs graph_partition"
    generate = graph.codegen

    def generate_and_wrap() -> Any:
        code, kernels = generate()
        layouts = [_layout(result) for result in graph.graph_outputs]
        text = json.dumps({**description, "layouts": layouts if description["source"] else []})
        module = description["wrapper"]
        code.value += f"\nimport {module}\ncall = {module}.wrap(call, {text!r})\n"
        return code, kernels

    graph.codegen = generate_and_wrap


def _layout(result: Any) -> dict[str, list[int]]:
    """What later graphs assume of a result: its strides or, if they are symbolic, their order."""
    strides = result.maybe_get_stride() if isinstance(result, ir.IRNode) else None
    if not strides:
        return {}
    if all(isinstance(stride, int) or stride.is_number for stride in strides):
        return {"strides": list(map(int, strides))}
    return {"order": list(ir.get_fill_order(strides, V.graph.sizevars.shape_env))[::-1]}


def _spare_buffers(inputs: list[Any]) -> dict[int, str]:
    """The names of the buffers that nothing else reads, by their place among the inputs.

    A result written over its input, still in the cache, costs half of what a fresh one does.
    """
    graph, spare = V.graph, {}
    sources: Any = graph.current_node.args[0]
    uses = Counter(sources)
    for index, (source, lowered) in enumerate(zip(sources, inputs, strict=True)):
        name = lowered.get_name()
        buffer: Any = graph.name_to_buffer.get(name)
        allocated = isinstance(buffer, ir.ComputedBuffer | ir.ExternKernelOut | ir.MultiOutput)
        owned = allocated and not isinstance(buffer.layout, ir.NonOwningLayout)
        aligned = lowered.get_layout().offset == 0 and not config.memory_planning
        if owned and aligned and uses[source] == 1 and _is_private(source):
            spare[index] = name
    return spare


def _give_up(kernel: Any, names: list[str]) -> None:
    """Inductor frees no buffer that it may not reuse, so the code drops these after the call."""
    V.graph.never_reuse_buffers.update(names)
    call = kernel.codegen

    def call_and_drop(wrapper: Any) -> None:
        call(wrapper)
        wrapper.writeline(f"{' = '.join(names)} = None")

    kernel.codegen = call_and_drop


def _prepare_for_cpp(arguments: dict[str, Any]) -> None:
    if torch.__version__ < "2.12":  # It cannot pass an optional list.
        raise RuntimeError("with hooks, cpp_wrapper needs torch 2.12 or later: turn it off")
    if "plan" in arguments:  # Strings go into the C++ unescaped.
        arguments["plan"] = quote(arguments["plan"])


def _unpack_as_list(kernel: Any) -> None:
    """Before torch 2.14, `cpp_wrapper` takes a list of one result for a tensor, and crashes."""
    call, returned = kernel.codegen, f"py_{kernel.get_name()}.get()"
    wrong = f"PyCapsule_GetPointer({returned}"
    right = f"PyCapsule_GetPointer(PyList_GET_ITEM({returned}, 0)"

    def call_and_mend(wrapper: Any) -> None:
        start = len(wrapper.lines)
        call(wrapper)
        wrapper.lines[start:] = [
            line.replace(wrong, right) if isinstance(line, str) else line
            for line in wrapper.lines[start:]
        ]

    kernel.codegen = call_and_mend


def _is_private(node: Node) -> bool:
    """Whether the node, through views, is the only reader of freshly computed memory."""
    while sum(user.target is not aten.sym_size.int for user in node.users) == 1:
        if node.target not in _VIEWS:
            return node.target in _FRESH
        node = node.all_input_nodes[0]
    return False


def _pin(kernel: Any) -> None:
    """Keep the matmuls and other library calls since the last `comms` op between the two.

    Otherwise the scheduler reorders for memory, and undoes the overlap. Pointwise work stays free
    to move and fuse. These are the edges that `control_deps` adds, without its wrapping of nodes.
    """
    graph: Any = V.graph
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


for _op in (ops.CHECK, ops.WAIT, *ops.BLOCKING.values(), *ops.START.values()):
    _lower(_op, pinned=True)
_lower(ops.GRADIENT, pinned=False)
