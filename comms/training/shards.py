"""The two ops of a sharded parameter: one gathers it, and one scatters its gradient.

A hooked graph replaces them with plain collectives before the passes run. Anywhere else they run as
they are here: checked and exact, but one tensor at a time.
"""

import functools
import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comms import compat
from comms.agreement.plan import BLOCK, Entry, Plan
from comms.dispatch.check import announce
from comms.dispatch.communicator import communicator_for
from comms.dispatch.eager import CallOptions, call_for
from comms.dispatch.ops import library
from comms.job.job import Table
from comms.text import warn_once


class Layout(NamedTuple):
    """How a weight is cut along its first dimension, as by `torch.chunk`. It travels as JSON.

    Every rank holds the whole of a weight that has no dimension.
    """

    group: str
    size: int  # ranks in the group
    shape: list[int]  # of the whole weight
    shard_shape: list[int]  # on this rank
    name: str = ""
    aliases: tuple[str, ...] = ()  # every full name that it may stand for

    @property
    def rows(self) -> int:
        """The rows that each rank sends. The last ranks pad their shards to this length."""
        return -(-self.shape[0] // self.size)

    def __str__(self) -> str:
        return json.dumps(self)


@functools.lru_cache(maxsize=16384)
def parse_layout(text: str) -> Layout:
    layout = Layout(*json.loads(text))
    return layout._replace(aliases=tuple(layout.aliases))


@compat.without_dynamo
def _gather(shard: Tensor, text: str) -> Tensor:
    layout = parse_layout(text)
    _require_shape(shard, layout)
    if not layout.shape:
        return shard.clone()
    return _send("all_gather", "", _padded(shard, layout.rows), layout)[: layout.shape[0]].data


@compat.without_dynamo
def _scatter(gradient: Tensor, text: str) -> Tensor:
    layout = parse_layout(text)
    if not layout.shape:
        return _send("all_reduce", "avg", gradient, layout)
    warn_that_it_is_kept(gradient, layout.size)
    whole = _padded(gradient, layout.rows * layout.size)
    return _send("reduce_scatter", "avg", whole, layout)[: layout.shard_shape[0]].data


def warn_that_it_is_kept(weight: Tensor, ranks: int) -> None:
    if ranks > 1 and weight.nbytes >= 1 << 20:  # Smaller ones cost little memory.
        warn_once(
            "code that the hooks did not compile reads large sharded weights. Its values are "
            "right, but it keeps those weights whole until the backward pass, and no pass sees "
            "their collectives. If the model is compiled with hooks, TORCH_LOGS=graph_breaks "
            "shows what Dynamo left to eager"
        )


def _padded(tensor: Tensor, rows: int) -> Tensor:
    missing = rows - len(tensor)
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor


def _send(kind: str, op: str, tensor: Tensor, layout: Layout) -> Tensor:
    call = call_for(
        tensor, op, compat.group_named(layout.group), None, (layout.name,), CallOptions(kind)
    )
    return call.start([tensor.resolve_conj().resolve_neg().contiguous()]).result()[0]


def _require_shape(shard: Tensor, layout: Layout) -> None:
    if list(shard.shape) != layout.shard_shape:
        raise RuntimeError(
            f"{layout.name or 'a weight'} has been replaced since data_parallel sharded it: this "
            f"rank should hold {layout.shard_shape} of it, but holds {list(shard.shape)}"
        )


def _fake_gather(shard: Tensor, text: str) -> Tensor:
    _require_shape(shard, layout := parse_layout(text))
    return shard.new_empty(layout.shape)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    if gradient.is_sparse:
        name = parse_layout(ctx.layout).name
        raise TypeError(f"data_parallel cannot average the sparse gradient of {name}")
    return SCATTER(gradient, ctx.layout), None


def _no_second_derivative(ctx: Any, gradient: Tensor) -> None:
    raise RuntimeError("the gradient of a sharded parameter cannot be differentiated again")


def _define(schema: str, real: Any, fake: Any, backward: Any) -> Any:
    name = library.define(schema)
    library.impl(name, real, "CompositeExplicitAutograd")
    op = getattr(torch.ops.comms, name).default
    torch.library.register_fake(op, fake, lib=library)
    torch.library.register_autograd(op, backward, setup_context=_keep_layout, lib=library)
    return op


def _keep_layout(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.layout = inputs[1]


GATHER = _define(
    "gather_weight(Tensor shard, str layout) -> Tensor", _gather, _fake_gather, _backward
)
SCATTER = _define(
    "scatter_gradient(Tensor gradient, str layout) -> Tensor",
    _scatter,
    lambda gradient, text: gradient.new_empty(parse_layout(text).shard_shape),
    _no_second_derivative,
)


class Blocks(Table[tuple[object, str], Plan]):
    """Has the ranks compare which block a graph runs for. Identical blocks share one plan."""

    def enter(self, group: str, first_weight: str) -> None:
        communicator = communicator_for(group)
        if (key := (communicator, first_weight)) not in self.items:
            self.items[key] = Plan([Entry(BLOCK, group, names=(first_weight,))], group)
        announce(self.items[key], communicator, ())
