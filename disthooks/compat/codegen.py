"""Inductor's IR and generated code, for the graph that is being lowered."""

import itertools
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from disthooks.compat.private import pytree
from disthooks.compat.private_inductor import V, config, ir, register_lowering


def register(op: Any, lower: Callable[[Node, dict[str, Any]], Any]) -> None:
    """`lower` gets each node that calls the op, and its lowered arguments by name."""
    names = [argument.name for argument in op._schema.arguments]

    def lowering(*positional: Any) -> Any:
        result = lower(V.graph.current_node, dict(zip(names, positional, strict=True)))
        return pytree.tree_map_only(ir.IRNode, ir.TensorBox.create, result)

    register_lowering(op, type_promotion_kind=None)(lowering)


def is_python() -> bool:
    return not (V.graph.cpp_wrapper or V.graph.fx_wrapper)


def is_cpp_wrapper() -> bool:
    """Whether the code is C++, but not AOTInductor's."""
    return V.graph.cpp_wrapper and not V.graph.aot_mode


def call(op: Any, arguments: dict[str, Any], suffix: str) -> tuple[Any, Any]:
    """Emits a call of the op, with `suffix` behind its Python name. Returns kernel and result."""
    first_new = len(V.graph.operations)
    result = ir.FallbackKernel.create(op, *arguments.values())
    created = V.graph.operations[first_new:]
    kernel: Any = next(each for each in created if getattr(each, "op_overload", None) is op)
    kernel.python_kernel_name += suffix
    if V.graph.cpp_wrapper and isinstance(result, list) and len(result) == 1:
        _unpack_as_list(kernel)
    return kernel, result


def contiguous_buffer(value: Any) -> Any:
    """The value in a contiguous buffer. `require_contiguous` alone skips a single value."""
    buffer = ir.ExternKernel.realize_input(value)
    # It fails on a contiguous stride of 0, which only an empty tensor has.
    return buffer if buffer.is_zero_elements() else ir.ExternKernel.require_contiguous(buffer)


def append_to_module(lines: Callable[[list[dict[str, list[int]]]], str]) -> bool:
    """Adds `lines(layouts of the results)` to the generated Python module, once for a graph."""
    graph: Any = V.graph
    if "codegen" in vars(graph) or graph.aot_mode or graph.fx_wrapper:
        return False
    generate = graph.codegen

    def generate_and_append() -> Any:
        code, kernels = generate()
        code.value += lines([_layout(result) for result in graph.graph_outputs])
        return code, kernels

    graph.codegen = generate_and_append
    return True


def forbid_recording_all_of_call(reason: str) -> None:
    """Turns CUDA graphs off for this graph, unless Inductor records it in partitions."""
    if not config.graph_partition:
        V.graph.disable_cudagraphs_reason = reason


def _layout(result: Any) -> dict[str, list[int]]:
    """What later graphs assume of a result: its strides or, if they are symbolic, their order."""
    strides = result.maybe_get_stride() if isinstance(result, ir.IRNode) else None
    if not strides:
        return {}
    if all(isinstance(stride, int) or stride.is_number for stride in strides):
        return {"strides": list(map(int, strides))}
    return {"order": list(ir.get_fill_order(strides, V.graph.sizevars.shape_env))[::-1]}


def has_own_memory(value: Any) -> bool:
    """Whether a lowered value starts a buffer that the generated code allocates by itself."""
    buffer: Any = V.graph.name_to_buffer.get(value.get_name())
    allocated = isinstance(buffer, ir.ComputedBuffer | ir.ExternKernelOut | ir.MultiOutput)
    owned = allocated and not isinstance(buffer.layout, ir.NonOwningLayout)
    return owned and value.get_layout().offset == 0 and not config.memory_planning


def never_overwrite(*values: Any) -> None:
    """Keeps the generated code from using these buffers again for other values."""
    V.graph.never_reuse_buffers.update(value.get_name() for value in values)


def drop_after(kernel: Any, values: list[Any]) -> None:
    """Has the generated code drop these buffers behind the call, and not reuse them."""
    names = [value.get_name() for value in values]
    never_overwrite(*values)
    generate = kernel.codegen

    def call_and_drop(wrapper: Any) -> None:
        generate(wrapper)
        wrapper.writeline(f"{' = '.join(names)} = None")

    kernel.codegen = call_and_drop


def _unpack_as_list(kernel: Any) -> None:
    """Before torch 2.14, `cpp_wrapper` takes a list of one result for a tensor, and crashes."""
    generate, returned = kernel.codegen, f"py_{kernel.get_name()}.get()"
    wrong = f"PyCapsule_GetPointer({returned}"
    right = f"PyCapsule_GetPointer(PyList_GET_ITEM({returned}, 0)"

    def call_and_mend(wrapper: Any) -> None:
        start = len(wrapper.lines)
        generate(wrapper)
        wrapper.lines[start:] = [
            line.replace(wrong, right) if isinstance(line, str) else line
            for line in wrapper.lines[start:]
        ]

    kernel.codegen = call_and_mend


def keep_order_with_library_calls(kernel: Any) -> None:
    """Keeps the matmuls and other library calls since the last such kernel between the two.

    Pointwise work stays free to move and fuse. These are the edges that `control_deps` adds,
    without its wrapping of nodes.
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
