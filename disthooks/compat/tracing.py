"""Ops, fake tensors, symbolic sizes and the state of the running compilation."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import symbolic_shapes

from disthooks.compat import private
from disthooks.compat.private import (
    BackendCompilerFailed,
    CompileContext,
    FakeTensor,
    FakeTensorMode,
    HigherOrderOperator,
    OpNamespace,
    OpOverload,
    TracingContext,
    enable_python_dispatcher,
)

leaves, map_leaves = private.pytree.tree_leaves, private.pytree.tree_map
functional_ops = private.functional_ops
has_storage = private.has_storage  # False for a sparse tensor, and inside a `torch.func` transform
is_wrapper_subclass = private.is_traceable_wrapper_subclass
COLLECTIVE_NAMESPACES = ("_c10d_functional", "c10d", "_dtensor", "symm_mem")
ENTRY = "disthooks_entry"  # in the meta of a graph's output: what `entry.wrap` is to get
_STAND_INS = "disthooks_stand_ins"  # on Dynamo's output: the parameter that a node stands for
E = TypeVar("E", bound=Exception)


def is_op(target: object) -> bool:
    return isinstance(target, OpOverload)


def mutates(target: object) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def is_higher_order(target: object) -> bool:
    return isinstance(target, HigherOrderOperator)


def name_in_torch_ops(item: object) -> str | None:
    """The name of an op, a packet of overloads or a namespace. None for anything else."""
    if type(item).__module__ != "torch._ops":
        return None
    return item.name if isinstance(item, OpNamespace) else str(item)


def is_compiled(model: torch.nn.Module) -> bool:
    return hasattr(model, "_orig_mod")


def is_fake(item: object) -> bool:
    return isinstance(item, FakeTensor)


def composite_ops() -> dict[OpOverload, Callable[..., Any]]:
    """The part of export's decompositions that eager PyTorch applies too."""
    table = torch.export.default_decompositions().materialize()
    return {
        op: how for op, how in table.items() if isinstance(op, OpOverload) and op._can_decompose()
    }


def is_piece_of_split(tensor: torch.Tensor) -> bool:
    """Whether it is one of several views that one op gave. Autograd forbids writes to those."""
    autograd = private.native_autograd
    several = autograd.CreationMeta.MULTI_OUTPUT_NODE
    return tensor._is_view() and autograd._get_creation_meta(tensor) == several


def fake_mode_of(graph: Graph) -> FakeTensorMode | None:
    values = (leaf for node in graph.nodes for leaf in leaves(node.meta.get("val")))
    return next((leaf.fake_mode for leaf in values if isinstance(leaf, FakeTensor)), None)


def evaluate(node: Node, args: Any, kwargs: Any) -> Any:
    """Run a node on fake values."""
    mode = fake_mode_of(node.graph)
    with mode or new_fake_mode(), enable_python_dispatcher(), torch.no_grad():
        result = node.target(*args, **kwargs)  # type: ignore[operator]
    shapes = mode and mode.shape_env
    if shapes and (bindings := symbolic_shapes.compute_unbacked_bindings(shapes, result)):
        node.meta["unbacked_bindings"] = bindings
    return result


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv(), allow_non_fake_inputs=True)


def new_symbol(mode: FakeTensorMode) -> torch.SymInt:
    shapes: Any = mode.shape_env
    with shapes.ignore_fresh_unbacked_symbols():
        symbol: torch.SymInt = shapes.create_unbacked_symint()
    private.check(symbol >= 0)
    return symbol


def constant(size: int | torch.SymInt) -> int | None:
    """The value of a size that is not symbolic. Never adds a guard."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None


def sizes_differ(first: int | torch.SymInt, second: int | torch.SymInt) -> bool:
    """Whether two sizes differ in value, which `2 * (n // 2)` and `n` may not. Adds no guard."""
    examples = [size if isinstance(size, int) else size.node.hint for size in (first, second)]
    if None in examples:
        return bool(symbolic_shapes.statically_known_true(first != second))
    return bool(examples[0] != examples[1])


def unbacked_symbols(node: Node) -> tuple[list[Any], list[Any]]:
    """The data-dependent sizes that a node defines, and those in its result."""
    value = [v for v in leaves(node.meta.get("val")) if isinstance(v, torch.Tensor | torch.SymInt)]
    return list(node.meta.get("unbacked_bindings", ())), [
        *symbolic_shapes.free_unbacked_symbols(value)
    ]


def has_unbacked_symbols(value: Any) -> bool:
    return bool(symbolic_shapes.free_unbacked_symbols(value))


def is_outermost(graph: Graph) -> bool:
    """Whether the graph is not the body of a `cond` or an `invoke_subgraph`."""
    return "user_visible_output_idxs" in graph.output_node().meta


def compilation() -> object | None:
    """One object for a forward graph and its backward, however late that compiles."""
    return TracingContext.try_get()


def phase() -> str:
    context = TracingContext.try_get()
    name = context.aot_graph_name[0] if context and context.aot_graph_name else ""
    return next((known for known in ("forward", "backward") if name.endswith(known)), "inference")


class Argument(NamedTuple):
    source: str  # like `L['self']._parameters['weight']`
    value: Any
    differentiated: bool  # The graph itself takes a gradient with respect to it.


def real_arguments() -> list[Argument]:
    """The arguments of the graph that Dynamo is handing to its backend."""
    try:
        output = private.InstructionTranslator.current_tx().output
    except AttributeError:  # Dynamo is not what compiles.
        return []
    arguments = []
    for node, each in zip(output.placeholders, output.graphargs, strict=True):
        name = getattr(each.source, "name", "")
        differentiated = any(user.target is torch.autograd.grad for user in node.users)
        arguments.append(Argument(name() if callable(name) else name, each.example, differentiated))
    return arguments


def at_end_of_trace(finalizer: Callable[[GraphModule], None]) -> None:
    """While Dynamo traces: `finalizer` may edit the graph, ahead of the backend and its cache."""
    output = private.InstructionTranslator.current_tx().output
    if finalizer not in output.register_finalizer_fns:
        output.add_graph_finalizer(finalizer)


def traced_calls() -> Iterator[CodeType]:
    """While Dynamo traces: the functions that it is inside of."""
    frame: Any = private.InstructionTranslator.current_tx().output.current_tx
    while frame is not None:
        yield frame.f_code
        frame = getattr(frame, "parent", None)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides eager work from `torch.func`, and from modes such as selective checkpointing's."""
    with private.without_modes(), private.without_transforms():
        yield


def as_parameter(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """In code that Dynamo traces: makes `tensor` stand for `parameter`.

    It counts as an `nn.Parameter`, and has the parameter's `grad` and Python attributes. Setting
    one of those breaks the graph.
    """
    private.comptime(_relabel)
    return tensor


def _relabel(context: Any) -> None:
    variable, parameter = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
        for name in ("tensor", "parameter")
    )
    if variable.class_type is torch.Tensor:
        variable.class_type = torch.nn.Parameter
    variable.mutation_type = None
    _forward_attributes()
    output = private.InstructionTranslator.current_tx().output
    vars(output).setdefault(_STAND_INS, {})[variable.proxy.node] = parameter


@functools.cache
def _forward_attributes() -> None:
    """Dynamo calls `dynamic_getattr` for `grad`, and for the names that a tensor's class lacks."""
    stock, build = private.TensorVariable.dynamic_getattr, private.VariableTracker.build

    def dynamic_getattr(variable: Any, tx: Any, name: str) -> Any:
        parameter = vars(tx.output).get(_STAND_INS, {}).get(variable.proxy.node)
        if parameter is None or (name != "grad" and hasattr(variable.class_type, name)):
            return stock(variable, tx, name)
        parameter.call_obj_hasattr(tx, name)  # It guards on a missing attribute too.
        return build(tx, getattr).call_function(tx, [parameter, build(tx, name)], {})

    private.TensorVariable.dynamic_getattr = dynamic_getattr  # type: ignore[assignment]


def leave_to_eager(reason: str) -> None:
    """In a finalizer: has the traced function run uncompiled. Returns if `fullgraph` bars that."""
    if not private.InstructionTranslator.current_tx().one_graph:
        raise private.dynamo.exc.SkipFrame(reason)


def gradient_places(graph: Graph) -> dict[int, int]:
    """For each argument of the forward, where its backward graph returns the gradient's values."""
    places = {}
    for place, meaning in enumerate(graph.output_node().meta.get("desc") or ()):
        if getattr(meaning, "attr", None) == "_local_tensor":
            meaning = meaning.base
        argument = getattr(meaning, "grad_of", None)
        if isinstance(argument, private.PlainAOTInput):
            places[argument.idx] = place
    return places


def set_result_strides(graph: Graph, place: int, strides: Sequence[Any]) -> None:
    """Sets a result's expected strides, or Inductor would copy it into its earlier layout."""
    if recorded := graph.output_node().meta.get("original_output_strides"):
        recorded[place] = strides


def is_recompile() -> bool:
    identity = CompileContext.current_compile_id()
    return bool(identity and identity.frame_compile_id)


def torch_trace_is_on() -> bool:
    handlers = logging.getLogger("torch.__trace").handlers
    return any(getattr(handler, "root_dir", None) for handler in handlers)


def torch_trace(name: str, encoding: str, payload: Callable[[], str]) -> None:
    metadata = {"name": name, "encoding": encoding}
    private.torch_logging.trace_structured(
        "artifact", metadata_fn=lambda: metadata, payload_fn=payload
    )


@contextlib.contextmanager
def fake_world(rank: int, size: int, groups: dict[str, list[int]]) -> Iterator[None]:
    """Process groups with these names and members, which carry nothing."""
    state: Any = dist.distributed_c10d._world
    excepthook = sys.excepthook  # A process group puts its rank before every traceback, for good.
    dist.init_process_group("fake", rank=rank, world_size=size, store=private.fake_store())
    sys.excepthook = excepthook
    try:
        for name, members in groups.items():
            if name not in state.pg_names.values():
                state.group_count = len(state.pg_names) + 10**9  # clear of the wanted names
                order: Any = {} if members == sorted(members) else {"sort_ranks": False}
                group = dist.new_group(members, **order)
                group._set_group_name(name)
                state.pg_names[group] = name
                private.native_c10d._register_process_group(name, group)  # type: ignore[arg-type]
        yield
    finally:
        dist.destroy_process_group()


def real_values(tensor: torch.Tensor) -> Any:
    """A real tensor's values, even while the compiler has a fake mode on."""
    with private.without_modes():
        return tensor.tolist()


def unwrappable(kind: type[E], message: str, cause: Exception) -> E:
    """An error that reaches the user as a `kind`. Inductor and Dynamo wrap all but their own."""
    return _also_dynamos(kind)(message, cause)  # type: ignore[arg-type]


@functools.cache
def _also_dynamos(kind: type) -> type:
    def initialize(error: Any, message: str, cause: Exception) -> None:
        RuntimeError.__init__(error, message)
        error.first_useful_frame, error.backend_name, error.inner_exception = (
            None,
            "inductor",
            cause,
        )

    members = {
        "__init__": initialize,
        "__cause__": property(lambda error: error.inner_exception),  # Dynamo raises `from None`.
        "__module__": kind.__module__,
        "__reduce__": lambda error: (
            kind,
            (str(error),),
            {"__notes__": getattr(error, "__notes__", [])},
        ),
        "__str__": lambda error: error.args[0],
    }
    return type(kind.__name__, (kind, BackendCompilerFailed), members)
