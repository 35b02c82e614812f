"""`comms.all_reduce`, the eager all-reduce that can take a codec."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from comms import compat
from comms.dispatch.eager import CallOptions, call_for
from comms.dispatch.quick_path import MOST_KEPT, QuickPath, quick_path
from comms.job.job import Attachment
from comms.source import caller
from comms.watch import profile

_profiler = compat.profiler
_quick_paths: dict[object, QuickPath] = {}


class _ForgetQuickPaths(Attachment):
    def close(self) -> None:
        _quick_paths.clear()

    forget_destroyed_groups = close


def all_reduce(
    x: Tensor, op: str = "sum", group: dist.ProcessGroup | None = None, *, codec: str | None = None
) -> Tensor:
    """The reduction of `x` over the group, as a new tensor that does not track gradients.

    Within a host it goes through shared memory. `codec` is "int8", "int4", "bf16" or "auto"; it
    leaves integers and float64 exact.
    """
    if is_dynamo_compiling():
        return _all_reduce_outside_graph(x, op, group, codec=codec)
    if type(x) is not Tensor or x.requires_grad or x.is_neg() or x.is_conj():
        x = _plain(x)
    if _profiler._is_profiler_enabled:
        with compat.profiled("comms::all_reduce", [x]):
            return _by_the_usual_path(x.contiguous(), op, group, codec, None)
    key = (x.dtype, x.numel(), x.is_cpu, op, id(group), codec)
    if (quick := _quick_paths.get(key)) and (total := quick(x.contiguous())) is not None:
        return total
    return _by_the_usual_path(x.contiguous(), op, group, codec, key)


_all_reduce_outside_graph: Any = compat.without_dynamo(all_reduce)


def _by_the_usual_path(
    x: Tensor, op: str, group: dist.ProcessGroup | None, codec: str | None, key: object
) -> Tensor:
    call = call_for(
        x, op, group, codec, (), CallOptions(source=caller()) if profile.is_wanted() else None
    )
    total = call.start([x]).result()[0]
    if key and (quick := quick_path(call, x, in_place=False)):
        if len(_quick_paths) >= MOST_KEPT:
            _quick_paths.clear()
        call.communicator.job.attachment(_ForgetQuickPaths)
        _quick_paths[key] = quick
    return total


def _plain(x: Any) -> Tensor:
    if hasattr(x, "trigger_wait"):  # the result of a functional collective
        x = x.wait()
    if type(x) not in (Tensor, torch.nn.Parameter):
        raise TypeError(f"all_reduce takes a plain tensor, not {type(x).__name__}")
    return x.detach().resolve_conj().resolve_neg()
