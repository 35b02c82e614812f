"""The ops of a sharded parameter: two give it whole, and one scatters its gradient.

A hooked graph replaces `GATHER` and `SCATTER` with plain collectives before the passes run.
Anywhere else they run as they are here: checked and exact, but one tensor at a time.
"""

from typing import Any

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
from comms.training.shards import kept
from comms.training.shards.layout import Layout, padded, parse_layout


@compat.without_dynamo
def _gather(shard: Tensor, text: str) -> Tensor:
    layout = parse_layout(text)
    layout.require_shard(shard)
    if not layout.shape:
        return shard.clone()
    return _send("all_gather", "", padded(shard, layout.rows), layout)[: layout.shape[0]].data


@compat.without_dynamo
def _scatter(gradient: Tensor, text: str) -> Tensor:
    layout = parse_layout(text)
    if not layout.shape:
        return _send("all_reduce", "avg", gradient, layout)
    if not layout.is_kept:
        warn_that_it_is_kept(gradient, layout.size)
    whole = padded(gradient, layout.rows * layout.size)
    return _send("reduce_scatter", "avg", whole, layout)[: layout.shard_shape[0]].data


def warn_that_it_is_kept(weight: Tensor, ranks: int) -> None:
    if ranks > 1 and weight.nbytes >= 1 << 20:  # Smaller ones cost little memory.
        warn_once(
            "code that the hooks did not compile reads large sharded weights. Its values are "
            "right, but it keeps those weights whole until the backward pass, and no pass sees "
            "their collectives. If the model is compiled with hooks, TORCH_LOGS=graph_breaks "
            "shows what Dynamo left to eager"
        )


def _send(kind: str, op: str, tensor: Tensor, layout: Layout) -> Tensor:
    call = call_for(
        tensor, op, compat.group_named(layout.group), None, (layout.name,), CallOptions(kind)
    )
    return call.start([tensor.resolve_conj().resolve_neg().contiguous()]).result()[0]


def _read_kept(shard: Tensor, text: str, route: str, codec: str, shared: bool) -> Tensor:
    """With `shared`, the result is the kept copy itself, so its caller must never write to it."""
    whole = kept.read(shard, parse_layout(text), route, codec)
    return whole if shared else whole.clone()


def _fake_gather(shard: Tensor, text: str, *how: object) -> Tensor:
    (layout := parse_layout(text)).require_shard(shard)
    return shard.new_empty(layout.shape)


def scatter_gradient(gradient: Tensor, text: str) -> Tensor:
    """This rank's rows of the average of the ranks' whole gradients, which may be padded."""
    if gradient.is_sparse:
        name = parse_layout(text).name
        raise TypeError(f"data_parallel cannot average the sparse gradient of {name}")
    mean: Tensor = SCATTER(gradient, text)
    return mean


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return scatter_gradient(gradient, ctx.layout), *[None] * (len(ctx.needs_input_grad) - 1)


def _no_second_derivative(ctx: Any, gradient: Tensor) -> None:
    raise RuntimeError("the gradient of a sharded parameter cannot be differentiated again")


def _define(schema: str, real: Any, fake: Any, backward: Any, *tags: torch.Tag) -> Any:
    name = library.define(schema, tags=tags)
    library.impl(name, real, "CompositeExplicitAutograd")
    op = getattr(torch.ops.comms, name).default
    torch.library.register_fake(op, fake, lib=library)
    torch.library.register_autograd(op, backward, setup_context=_keep_layout, lib=library)
    return op


def _keep_layout(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.layout = inputs[1]


GATHER = _define(
    "gather_weight(Tensor shard, str layout) -> Tensor", _gather, _fake_gather, _backward
)
KEPT = _define(
    "kept_weight(Tensor shard, str layout, str route, str codec, bool shared) -> Tensor",
    compat.without_dynamo(_read_kept),
    _fake_gather,
    _backward,
    torch.Tag.cudagraph_unsafe,  # It may have to wait for a gather.
)
KEPT.direct = _read_kept  # for Inductor's generated code, as in `dispatch.ops.define`
READS = (GATHER, KEPT)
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
