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
from disthooks.compat import tracing
from disthooks.errors import unknown
from disthooks.graph import values
from disthooks.graph.collectives import OPTIONS, OURS, STOCK, STOCK_WAIT, Collective, memberships
from disthooks.graph.values import Size, arithmetic, call, value

Splits = tuple[Sequence[Size], Sequence[Size]]  # the rows to receive from each rank, and to send
_STOCK_OPS = {kind: op for op, kind in STOCK.items()}


class Template(NamedTuple):
    """What a new collective takes from an old one, or from the mere name of a group."""

    group: str
    group_size: int
    op: str | None = None
    splits: Splits | None = None
    options: Mapping[str, Any] = {}
    stack_trace: str | None = None


class Details(NamedTuple):
    """The arguments of `PassContext.emit` that only some kinds of collective take."""

    op: str | None = None
    splits: Splits | None = None
    dim: int = 0
    root: int | None = None
    to: Sequence[int] | None = None


def template_of(like: Collective | str) -> Template:
    if isinstance(like, Collective):
        trace = like.node.meta.get("stack_trace")
        return Template(like.group, like.group_size, like.op, like.splits, like.options, trace)
    if like not in (groups := memberships()):
        raise ValueError(f"the members of group {like!r} can change, so passes leave it alone")
    return Template(like, len(groups[like]))


def emit(kind: str, inputs: Sequence[Node], like: Template, details: Details) -> list[Node]:
    """A collective at the graph's insertion point. Returns its results.

    It is PyTorch's own op where that can carry it, so that later passes see what they expect.
    """
    op, splits = details.op, details.splits
    first = _check_inputs(kind, inputs, like.group_size)
    plain = Spec(kind, like.group, like.group_size, first.device.type, _op(kind, op, like))
    options = dict(like.options)
    if options.get("codec") and why_not_encoded(options["codec"], plain.op, first.dtype):
        del options["codec"]
    spec, graph = replace(plain, **_fields(options)), inputs[0].graph
    rows = _splits(kind, splits, inputs[0], like)
    if spec == plain and len(inputs) == 1 and (first.dim() or kind == "all_reduce"):
        start = call(graph, _STOCK_OPS[kind], inputs[0], *_stock_arguments(spec, rows), spec.group)
        results = [call(graph, STOCK_WAIT, start)]
    else:
        start = call(graph, ops.START[kind], list(inputs), str(spec), list(rows), [])
        wait = _wait_for(start, inputs, spec, rows)
        results = [call(graph, operator.getitem, wait, index) for index in range(len(inputs))]
    trace = like.stack_trace or inputs[0].meta.get("stack_trace")
    start.meta.update({OPTIONS: options, "stack_trace": trace})
    return results


def _check_inputs(kind: str, inputs: Sequence[Node], size: int) -> torch.Tensor:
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
        if kind == "reduce_scatter":
            _require_even(each, size, kind)
    return first


def _require_even(tensor: Node, size: int, kind: str) -> None:
    if (tracing.constant(value(tensor).shape[0]) or 0) % size:
        raise ValueError(
            f"{kind} needs a first dimension that {size} ranks divide, "
            f"but {tensor} is {values.describe(value(tensor))}"
        )


def _op(kind: str, op: str | None, like: Template) -> str:
    if kind not in ("all_reduce", "reduce_scatter"):
        if op is not None:
            raise ValueError(f"an {kind} reduces nothing, so it takes no op")
        return ""
    if not (op := op or like.op):
        raise ValueError(f'like= has no op for this {kind} to take: pass one, as in op="sum"')
    if op not in REDUCE_OPS:
        raise ValueError(f"op must be one of the strings {', '.join(REDUCE_OPS)}, not {op!r}")
    return op


def _splits(kind: str, splits: Splits | None, tensor: Node, like: Template) -> list[Size]:
    size = like.group_size
    if kind != "all_to_all":
        if splits is not None:
            raise ValueError(f"only an all_to_all has splits, not an {kind}")
        return []
    if not (splits := splits or like.splits):
        _require_even(tensor, size, "without splits=, all_to_all")
        return [arithmetic(operator.floordiv, values.sizes(tensor)[0], size)] * 2 * size
    if len(splits) != 2 or any(not isinstance(s, Sequence) or len(s) != size for s in splits):
        raise ValueError(f"splits must be (received, sent), each with {size} counts, not {splits}")
    if any(isinstance(count, int) and count < 0 for counts in splits for count in counts):
        raise ValueError(f"splits cannot be negative, but are {splits}")
    sent: Any = splits[1]
    length = tracing.constant(value(tensor).shape[0])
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
    with start.graph.inserting_before(start):
        wait = _wait_for(start, inputs, spec, splits)
    result.prepend(wait)
    values.retarget(result, operator.getitem, wait, 0)
