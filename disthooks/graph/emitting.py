"""Puts collectives into a graph, and changes how they travel."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from comms.codecs import codec_dtypes
from comms.dispatch import ops
from comms.spec import KINDS, Spec
from comms.transport.backend import REDUCE_OPS
from disthooks.compat import symbolic, tracing
from disthooks.errors import unknown
from disthooks.graph import values
from disthooks.graph.collectives import OPTIONS, OURS, REARRANGES, STOCK, STOCK_WAIT, Collective
from disthooks.graph.groups import memberships
from disthooks.graph.values import Size, arithmetic, call, value

Splits = tuple[Sequence[Size], Sequence[Size]]  # the rows to receive from each rank, and to send
aten = torch.ops.aten
# The kinds that `emit` may leave to PyTorch's op. Its broadcast would keep the input's strides.
_STOCK_OPS = {kind: op for op, kind in STOCK.items() if kind != "broadcast"}
_WITH_DIM = ("all_gather", "reduce_scatter", "all_to_all")


class Template(NamedTuple):
    """What a new collective takes from an old one, or from the mere name of a group."""

    group: str
    group_size: int
    op: str | None = None
    splits: Splits | None = None
    options: Mapping[str, Any] = {}
    stack_trace: str | None = None
    root: int | None = None
    to: Sequence[int] | None = None
    dtype: torch.dtype | None = None


class Details(NamedTuple):
    """The arguments of `PassContext.emit` that only some kinds of collective take."""

    op: str | None = None
    splits: Splits | None = None
    dim: int = 0
    root: int | None = None
    to: Sequence[int] | None = None


def template_of(like: Collective | str) -> Template:
    if isinstance(like, Collective):
        rest = (like.options, like.node.meta.get("stack_trace"), like.root, like.to, like.dtype)
        return Template(like.group, like.group_size, like.op, like.splits, *rest)
    if like not in (groups := memberships()):
        raise ValueError(f"the members of group {like!r} can change, so passes leave it alone")
    return Template(like, len(groups[like]))


def emit(kind: str, inputs: Sequence[Node], like: Template, details: Details) -> list[Node]:
    """A collective at the graph's insertion point. Returns its results.

    A collective works along the first dimension. Any other is swapped with that one, and back.
    """
    first = _check_inputs(kind, inputs)
    dims = [_dim(kind, details.dim, each) for each in inputs]
    op, device = _op(kind, details.op, like), first.device.type
    is_whole = not (first.is_floating_point() or first.is_complex())
    if (op, device) == ("avg", "cpu") and is_whole and first.dtype != like.dtype:
        raise ValueError(f'{first.dtype} cannot be averaged: pass op="sum", and divide the result')
    root, to = _root(kind, details.root, like), _to(kind, details.to, like)
    for each, dim in zip(inputs, dims, strict=True) if kind == "reduce_scatter" else ():
        _require_even(each, dim, like.group_size, kind)
    rows = _splits(kind, details.splits, inputs[0], dims[0], like)
    spec = Spec(kind, like.group, like.group_size, device, op, root=root, to=to)
    trace = like.stack_trace or inputs[0].meta.get("stack_trace")
    with symbolic.without_guards(value(inputs[0])):
        swapped = [_swap(x, dim, {}) for x, dim in zip(inputs, dims, strict=True)]
        results = _along_first_dim(spec, swapped, rows, like._replace(stack_trace=trace))
        return [_swap(x, dim, {REARRANGES: True}) for x, dim in zip(results, dims, strict=True)]


def _swap(tensor: Node, dim: int, meta: dict[str, Any]) -> Node:
    """The tensor with its first dimension and `dim` swapped. New nodes get the `meta`."""
    if not dim:
        return tensor
    graph, dims = tensor.graph, list(range(value(tensor).dim()))
    dims[0], dims[dim] = dim, 0
    result = call(graph, aten.permute.default, tensor, dims)
    result.meta.update(meta)
    if not symbolic.is_surely_contiguous(value(result)):
        result = call(graph, aten.clone.default, result, memory_format=torch.contiguous_format)
        result.meta.update(meta)
    return result


def _along_first_dim(
    plain: Spec, inputs: Sequence[Node], rows: Sequence[Size], like: Template
) -> list[Node]:
    """It is PyTorch's own op where that can carry it, so that later passes see what they expect."""
    kind, first, options = plain.kind, value(inputs[0]), dict(like.options)
    if options.get("codec") and why_not_encoded(options["codec"], plain.op, first.dtype):
        del options["codec"]
    spec, graph = replace(plain, **_fields(options)), inputs[0].graph
    stock_takes = kind in _STOCK_OPS and len(inputs) == 1 and (first.dim() or kind == "all_reduce")
    if spec == plain and stock_takes:
        start = call(graph, _STOCK_OPS[kind], inputs[0], *_stock_arguments(spec, rows), spec.group)
        results = [call(graph, STOCK_WAIT, start)]
    else:
        start = call(graph, ops.START[kind], list(inputs), str(spec), list(rows), [])
        wait = _wait_for(start, inputs, spec, rows)
        results = [call(graph, operator.getitem, wait, index) for index in range(len(inputs))]
    start.meta.update({OPTIONS: options, "stack_trace": like.stack_trace})
    return results


def _check_inputs(kind: str, inputs: Sequence[Node]) -> torch.Tensor:
    """Raises unless one collective can carry the inputs. Returns the first one's fake value."""
    if kind not in KINDS:
        raise unknown("kind of collective", str(kind), KINDS)
    if not inputs or (kind == "all_to_all" and len(inputs) > 1):
        raise ValueError(f"one {kind} cannot carry {len(inputs)} tensors")
    for each in inputs:
        if not isinstance(each, Node) or not isinstance(fake := value(each), torch.Tensor):
            raise TypeError(f"a collective takes nodes that give a tensor, and {each!r} is none")
        first = value(inputs[0])
        if (fake.dtype, fake.device) != (first.dtype, first.device):
            raise ValueError(
                f"a bucket has one dtype and device, but {inputs[0]} is {first.dtype} on "
                f"{first.device} and {each} is {fake.dtype} on {fake.device}"
            )
        if kind in ("reduce_scatter", "all_to_all") and not fake.dim():
            raise ValueError(f"{kind} cuts a tensor into rows, but {each} has no dimension")
    return first


def _dim(kind: str, dim: int, tensor: Node) -> int:
    """The dimension, counted from the first."""
    if type(dim) is not int:
        raise TypeError(f"dim must be a whole number, not {dim!r}")
    if dim and kind not in _WITH_DIM:
        raise ValueError(f"{kind} takes no dim: that is for {', '.join(_WITH_DIM)}")
    count = max(value(tensor).dim(), 1)
    if not -count <= dim < count:
        raise ValueError(f"{tensor} is {values.describe(value(tensor))}, and has no dim {dim}")
    return dim % count


def _require_even(tensor: Node, dim: int, size: int, kind: str) -> None:
    """A symbolic length gets a guard, so one that does not divide compiles again and fails here."""
    length = value(tensor).shape[dim]
    if not symbolic.can_be_multiple(length, size):
        now = tracing.constant(length) is None and length.node.hint
        raise ValueError(
            f"{kind} needs a length that {size} ranks divide in dimension {dim}, but {tensor} is "
            f"{values.describe(value(tensor))}{f', where {length} is now {now}' if now else ''}. "
            f"Pad it to a multiple of {size}, or have the pass skip this collective"
        )


def _root(kind: str, root: int | None, like: Template) -> int:
    if kind != "broadcast":
        if root is not None:
            raise ValueError(f"{kind} takes no root: that is for a broadcast")
        return -1
    root = like.root if root is None else root
    if type(root) is not int or not 0 <= root < like.group_size:
        raise ValueError(
            f"a broadcast needs root=, a place in the group from 0 to {like.group_size - 1}, "
            f"not {root!r}"
        )
    return root


def _to(kind: str, to: Sequence[int] | None, like: Template) -> str:
    if kind != "permute":
        if to is not None:
            raise ValueError(f"{kind} takes no to=: that is for a permute")
        return ""
    to = like.to if to is None else to
    places = to if isinstance(to, Sequence) and all(type(each) is int for each in to) else ()
    if sorted(places) != list(range(like.group_size)):
        raise ValueError(
            f"a permute needs to=, a list that has each place from 0 to {like.group_size - 1} "
            f"once, not {to!r}"
        )
    return "+".join(map(str, places))


def _op(kind: str, op: str | None, like: Template) -> str:
    if kind not in ("all_reduce", "reduce_scatter"):
        if op is not None:
            raise ValueError(f"{kind} reduces nothing, so it takes no op")
        return ""
    if not (op := op or like.op):
        raise ValueError(f'like= has no op for this {kind} to take: pass one, as in op="sum"')
    if op not in REDUCE_OPS:
        raise ValueError(f"op must be one of the strings {', '.join(REDUCE_OPS)}, not {op!r}")
    return op


def _splits(kind: str, splits: Splits | None, tensor: Node, dim: int, like: Template) -> list[Size]:
    size = like.group_size
    if kind != "all_to_all":
        if splits is not None:
            raise ValueError(f"only an all_to_all has splits, and {kind} takes none")
        return []
    if not (splits := splits or like.splits):
        _require_even(tensor, dim, size, "without splits=, all_to_all")
        return [arithmetic(operator.floordiv, values.sizes(tensor)[dim], size)] * 2 * size
    if len(splits) != 2 or any(not isinstance(s, Sequence) or len(s) != size for s in splits):
        raise ValueError(f"splits must be (received, sent), each with {size} counts, not {splits}")
    if any(isinstance(count, int) and count < 0 for counts in splits for count in counts):
        raise ValueError(f"splits cannot be negative, but are {splits}")
    sent: Any = splits[1]
    length = tracing.constant(value(tensor).shape[dim])
    if length is not None and all(isinstance(n, int) for n in sent) and sum(sent) != length:
        raise ValueError(f"the splits send {sum(sent)} rows, but {tensor} has {length}")
    return [*splits[0], *sent]


def _stock_arguments(spec: Spec, splits: Sequence[Size]) -> tuple[Any, ...]:
    """The arguments of PyTorch's op that come between the input and the group."""
    return {
        "all_reduce": (spec.op,),
        "all_gather": (spec.size,),
        "reduce_scatter": (spec.op, spec.size),
        "all_to_all": (splits[: spec.size], splits[spec.size :]),
    }[spec.kind]


def _wait_for(start: Node, inputs: Sequence[Node], spec: Spec, splits: Sequence[Size]) -> Node:
    shapes = [_result_shape(values.sizes(each), spec, splits) for each in inputs]
    flat, dims = [size for shape in shapes for size in shape], [len(shape) for shape in shapes]
    return call(start.graph, ops.WAIT, start, flat, dims, value(inputs[0]).dtype, [])


def _result_shape(shape: list[Size], spec: Spec, splits: Sequence[Size]) -> list[Size]:
    if spec.kind == "all_gather":
        return [arithmetic(operator.mul, shape[0] if shape else 1, spec.size), *shape[1:]]
    if spec.kind == "reduce_scatter":
        return [arithmetic(operator.floordiv, shape[0], spec.size), *shape[1:]]
    if spec.kind == "all_to_all":
        add = functools.partial(arithmetic, operator.add)
        return [functools.reduce(add, splits[: spec.size]), *shape[1:]]
    return shape


def why_not_encoded(codec: str, op: str | None, dtype: torch.dtype) -> str | None:
    if dtype not in codec_dtypes(codec):
        return f"{codec} is not for {dtype}"
    return (
        f"a codec is for sums and averages, not {op}" if op and op not in ("sum", "avg") else None
    )


def update(collective: Collective, options: dict[str, Any]) -> None:
    codec, min_bytes = options.get("codec"), options.get("min_bytes", 0)
    if codec is not None and (reason := why_not_encoded(codec, collective.op, collective.dtype)):
        raise ValueError(f"{collective} cannot be encoded: {reason}")
    if not isinstance(min_bytes, int) or min_bytes < 0:
        raise ValueError(f"min_bytes must be a whole number, zero or more, not {min_bytes!r}")
    for name in ("same_host", "alone"):
        if not isinstance(options.get(name, False), bool):
            raise TypeError(f"{name} must be True or False, not {options[name]!r}")
    collective.node.meta[OPTIONS] = {**collective.options, **options}
    changes = _fields(options)
    if replace(collective._spec, **changes) != collective._spec:
        respecify(collective, **changes)


def _fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a spec that the options set."""
    fields = {name: options[name] for name in ("codec", "min_bytes") if name in options}
    if "same_host" in options:
        fields["route"] = "same_host" if options["same_host"] else "backend"
    return fields | ({"codec": ""} if fields.get("codec", "") is None else {})


def respecify(collective: Collective, **changes: Any) -> None:
    """Have one of our ops carry the collective, with these fields of its spec changed.

    The nodes of its start and its result stay, so that a pass can go on using those it holds.
    """
    start, spec = collective.node, replace(collective._spec, **changes)
    if start.target in OURS:
        start.update_arg(1, str(spec))
        return
    result, inputs, splits = collective.wait, collective.inputs, list(collective._splits)
    values.retarget(start, ops.START[spec.kind], list(inputs), str(spec), splits, [])
    with start.graph.inserting_before(start), symbolic.without_guards(value(inputs[0])):
        wait = _wait_for(start, inputs, spec, splits)
    result.prepend(wait)
    values.retarget(result, operator.getitem, wait, 0)
