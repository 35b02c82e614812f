"""The `torch.ops.comms` ops. Exported programs hold their schemas, so those never change.

Through the dispatcher, none mutates an argument, and no result shares memory with an argument or
another result. Inductor's direct calls may do both; see `define`. `after` is never read: it makes
an op depend on the one before it, so that no compiler can change their order.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from comms import compat
from comms.dispatch import conditional
from comms.dispatch.bound import BoundSpec, bind
from comms.dispatch.check import check
from comms.dispatch.communicator import Pending
from comms.job import state
from comms.job.job import Table
from comms.shapes import result_shapes
from comms.spec import KINDS, parse_spec
from comms.transport.base import Outcome

library = torch.library.Library("comms", "DEF")
_profiler = compat.profiler

Tensors = list[Tensor]
Sizes = Sequence[int]


class Started(Table[int, tuple[Pending, object]]):
    """The graphs' collectives in flight, by their handle's address."""


def _check(plan: str, sizes: Sizes, after: Tensors) -> Tensor:
    check(plan, sizes)
    return compat.empty_on_cpu((1,), (1,), torch.float32)


def _begin(bound: BoundSpec, inputs: Tensors, splits: Sizes) -> Outcome:
    if bound.spec.slots:
        return conditional.current().start(bound, inputs, splits)
    return bound.start(inputs, splits)


def _start_and_wait(inputs: Tensors, spec: str, splits: Sizes, after: Tensors) -> Tensors:
    outcome = _begin(bound := bind(spec), inputs, splits)
    return outcome if isinstance(outcome, list) else bound.communicator.finish(outcome)


def _stays_local(spec: str) -> bool:
    """Whether the collective sends nothing, as under `no_sync`. A profile omits those."""
    slots = parse_spec(spec).slot_numbers
    return bool(slots) and conditional.current().selection.labels.keys().isdisjoint(slots)


def _start(inputs: Tensors, spec: str, splits: Sizes, after: Tensors) -> Tensor:
    outcome = _begin(bound := bind(spec), inputs, splits)
    pending, handle = bound.communicator.track(outcome), _new_handle(inputs[0].device)
    started, address = bound.communicator.job.attachment(Started).items, handle.data_ptr()
    watch = weakref.ref(handle.untyped_storage(), functools.partial(_orphan, started, address))
    started[address] = (pending, watch)
    return handle


def _orphan(started: dict[int, tuple[Pending, object]], address: int, watch: object) -> None:
    """Hands the communicator a collective whose graph an exception ended before the wait."""
    pending, _ = started.pop(address)
    pending.communicator.orphans.append(pending)


def _wait(handle: Tensor, sizes: Sizes, dims: Sizes, dtype: torch.dtype, after: Tensors) -> Tensors:
    assert state.latest
    return state.latest.attachment(Started).items.pop(handle.data_ptr())[0].result()


def _new_handle(device: torch.device | str) -> Tensor:
    """A tensor that stands for a started collective or a check. Schemas call it `ticket`."""
    # A float, so that autograd follows it to `_no_gradient` instead of silently stopping.
    return torch.empty(1, dtype=torch.float32, device=device)


def _fake_results(inputs: Tensors, spec: str, splits: Sizes, after: Tensors) -> Tensors:
    return [inputs[0].new_empty(shape) for shape in result_shapes(inputs, parse_spec(spec), splits)]


def _fake_wait(
    handle: Tensor, sizes: Sizes, dims: Sizes, dtype: torch.dtype, after: Tensors
) -> Tensors:
    remaining = iter(sizes)
    return [handle.new_empty([next(remaining) for _ in range(n)], dtype=dtype) for n in dims]


def _no_gradient(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError(
        "a program with rewritten collectives cannot be differentiated; "
        "train through HookRegistry.compile, which rewrites the backward graph too"
    )


def _apart(results: Tensors) -> Tensors:
    """Copies results that share one buffer, since an op's schema cannot declare that."""
    buffers = {result.untyped_storage() for result in results}
    return results if len(buffers) == len(results) else [result.clone() for result in results]


def define(
    schema: str, real: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag
) -> Any:
    """Register an op that is kept even if its result is unused.

    Inductor's generated Python calls its `direct` attribute, which skips the dispatcher. There the
    inputs are known to be contiguous, and the spec may mark some as free to overwrite.
    """
    name = schema.split("(")[0]
    library.define(schema, tags=tags)
    torch.library.register_fake(f"comms::{name}", fake, lib=library)
    base, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.comms, base), overload or "default")
    compat.keep_when_unused(op)

    def dispatched(first: Any, *rest: Any) -> Any:
        dense = [value.contiguous() for value in first] if "Tensor[] inputs" in schema else first
        # AOTInductor passes None for an empty list of sizes.
        result = real(dense, *(() if argument is None else argument for argument in rest))
        return _apart(result) if isinstance(result, list) else result

    def direct(*args: Any) -> Any:
        if not _profiler._is_profiler_enabled or (base in KINDS and _stays_local(args[1])):
            return real(*args)
        with compat.profiled(f"comms::{base}", args[0] if isinstance(args[0], list) else ()):
            return real(*args)

    library.impl(name, dispatched, "CompositeExplicitAutograd")
    op.direct = direct
    return op


# A replayed CUDA graph runs no Python, so the check stays outside while collectives are captured.
CHECK = define(
    "check(str plan, SymInt[]? sizes, Tensor[] after) -> Tensor",
    _check,
    lambda *args: _new_handle("cpu"),
    torch.Tag.cudagraph_unsafe,
)
# `sizes` holds the results' shapes one after another, and `dims` the length of each.
WAIT = define(
    "wait(Tensor ticket, SymInt[]? sizes, int[] dims, ScalarType dtype, Tensor[] after)"
    " -> Tensor[]",
    _wait,
    _fake_wait,
)
# `splits` is for an all-to-all: the rows to receive from each rank, then those to send to each.
_ARGUMENTS = "(Tensor[] inputs, str spec, SymInt[]? splits, Tensor[] after)"
BLOCKING = {
    kind: define(f"{kind}{_ARGUMENTS} -> Tensor[]", _start_and_wait, _fake_results)
    for kind in KINDS
}
START = {
    kind: define(
        f"{kind}.start{_ARGUMENTS} -> Tensor", _start, lambda x, *_: _new_handle(x[0].device)
    )
    for kind in KINDS
}
# Marks a gradient of data_parallel while the passes run. It stays only if a hook has rewritten the
# gradient's all-reduce. `slot` and `result` are as in `in_graph.Slot`.
GRADIENT = define(
    "gradient(Tensor gradient, int slot, int result, str group, int[] order) -> Tensor",
    lambda gradient, slot, *_: conditional.current().take_in(gradient, slot),
    lambda gradient, *_: gradient.new_empty(gradient.shape),
)
for _op in (WAIT, *BLOCKING.values(), *START.values()):
    torch.library.register_autograd(_op, _no_gradient, lib=library)
