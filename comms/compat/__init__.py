"""The uses that `comms` makes of PyTorch's private interfaces. Two topics have files apart."""

import contextlib
import ctypes
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler as _profiler
from torch.distributed import distributed_c10d as _c10d

_native: Any = torch._C._distributed_c10d
_guards: Any = torch._C._dynamo.guards
OWN_GROUP = "disthooks:"  # begins the name of each backend from `backend_beside`
# None of these is a subclass of another. "nccl" makes the first up to torch 2.14, and the second
# from 2.15. In 2.16 the first is only another name for the second.
_NCCL_NAMES = ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
_NCCL = tuple(getattr(_native, name) for name in _NCCL_NAMES if hasattr(_native, name))
# Code that PyTorch generates has a path in there, but belongs to no module.
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_UNUSED_TAG = 2**31 - 7

# Takes sizes, strides and a dtype. Inductor's code calls it too, so it is in the caches.
empty_on_cpu: Callable[..., torch.Tensor] = _guards._empty_strided_cpu
profiler: Any = _profiler  # its `_is_profiler_enabled` is read on the hot path
profiled: Any = torch._C._profiler._RecordFunctionFast  # shows as an op, with its inputs' shapes
without_dynamo = torch._disable_dynamo


def groups() -> dict[dist.ProcessGroup, str]:
    """The live process groups of this rank, with their names."""
    return _c10d._world.pg_names  # type: ignore[return-value]


def group_named(name: str) -> dist.ProcessGroup:
    for group, group_name in groups().items():
        if group_name == name:
            return group
    raise RuntimeError(
        f"no process group is named {name!r}. Compiled and exported code refers to groups by the "
        "order of their creation: create the same groups first, or compile again after "
        "torch.compiler.reset()"
    )


def default_store() -> Any:
    return _c10d._get_default_store()


def backend_of(group: dist.ProcessGroup, device_type: str) -> Any:
    """The group's backend for the device. None if it has none, or is written in Python."""
    if is_written_in_python(group) or torch.device(device_type) not in group._device_types:
        return None
    return group._get_backend(torch.device(device_type))


def is_written_in_python(group: dist.ProcessGroup) -> bool:
    return type(group) is not dist.ProcessGroup


def is_gloo(group: dist.ProcessGroup, device_type: str) -> bool:
    return type(backend_of(group, device_type)) is _native.ProcessGroupGloo


def is_nccl(group: dist.ProcessGroup, device_type: str) -> bool:
    return is_nccl_backend(backend_of(group, device_type))


def is_nccl_backend(backend: Any) -> bool:
    return isinstance(backend, _NCCL)


def nccl_may_guess_its_gpu() -> bool:
    """Whether a new NCCL group needs a `device_id` to be sure of using the current GPU.

    From torch 2.15 a group connects as it is made, by default on a GPU chosen by its rank.
    """
    return any(map(_takes_device, _NCCL))


def _takes_device(kind: Any) -> bool:
    return "device_id" in (kind.__init__.__doc__ or "")  # pybind11 gives no signature but this.


def has_fixed_members(group: dist.ProcessGroup) -> bool:
    """Whether PyTorch lists all its ranks. A fault-tolerant group lists only this one."""
    listed = len(dist.get_process_group_ranks(group))
    return not is_written_in_python(group) or 1 < listed == group.size()


def is_connected(group: dist.ProcessGroup) -> bool:
    """Whether all its ranks are known to have made it. NCCL may connect only when used."""
    if is_nccl_backend(nccl := backend_of(group, "cuda")) and _has_communicator(nccl):
        return True
    return is_gloo(group, "cpu") and not os.environ.get("TORCH_GLOO_LAZY_INIT")


def _has_communicator(nccl: Any) -> bool:
    if hasattr(nccl, "_is_initialized"):
        return nccl._is_initialized()
    return bool(getattr(nccl, "comm_ptr", 0))  # In torch 2.14, ProcessGroupNCCL2 does not tell.


def timeout_of(group: dist.ProcessGroup, device_type: str = "") -> float | None:
    """The group's current timeout on the device, in seconds. A script may change it."""
    try:
        device = torch.device(device_type) if device_type else group._device_types[0]
        return float(group._get_backend(device).options._timeout.total_seconds())
    except (AttributeError, IndexError, RuntimeError):
        return None


def default_timeout(group: dist.ProcessGroup) -> float:
    """What PyTorch gives a group of this backend, unless the script names a timeout."""
    return _c10d._get_default_timeout(dist.get_backend(group)).total_seconds()


def set_backend_timeout(backend: Any, seconds: float) -> None:
    setter = getattr(backend, "set_timeout", None) or backend._set_default_timeout
    setter(timedelta(seconds=seconds))


def follow_default_group(made: Callable[[], object], ending: Callable[[bool], object]) -> None:
    """Calls `made` once a default group has its store, though not yet its table of ranks.

    `ending` is told whether the group is aborted. The group's store is still there then.
    """
    update = _c10d._update_default_pg

    def tell_and_update(pg: dist.ProcessGroup | None) -> None:
        try:
            if pg is None:
                callers = traceback.walk_stack(sys._getframe())
                ending(any(each.f_code.co_name == "_abort_process_group" for each, _ in callers))
        finally:
            update(pg)
        if pg is not None:
            made()

    _c10d._update_default_pg = tell_and_update


def backend_beside(
    group: dist.ProcessGroup,
    device_type: str,
    ranks: list[int],
    name: str,
    store: dist.Store,
    timeout: float,
) -> Any:
    """A new Gloo or NCCL backend like that of `group`, for some of its ranks.

    It is not in PyTorch's list of groups, so the other ranks take no part in making it. Its
    `name` appears in logs and in the flight recorder, and must be the same on all of its ranks.
    """
    theirs, named = backend_of(group, device_type), {}
    if type(theirs) is _native.ProcessGroupGloo:
        options = _native.ProcessGroupGloo._Options()
        # A collective tells its peers that it is ready only once it has a thread. With Gloo's two,
        # the link stands idle between buckets while that word travels. Eight cover `overlap`'s cap.
        options._devices = theirs.options._devices
        options._threads = max(theirs.options._threads, 8)
    else:
        # The other options say how the user's communicator was made, as by a split of another.
        options = type(theirs.options)(theirs.options.is_high_priority_stream)
        options.config = theirs.options.config
        if hasattr(options.config, "comm_name"):
            options.config.comm_name = OWN_GROUP + name
        options.global_ranks_in_group = [dist.get_global_rank(group, rank) for rank in ranks]
        if any(isinstance(theirs, kind) and _takes_device(kind) for kind in _NCCL):
            current = torch.device("cuda", torch.cuda.current_device())
            named["device_id"] = group.bound_device_id or current
        # This is usually called in a backward pass, when PyTorch's cache is at its largest.
        # NCCL cannot take its buffers from there.
        torch.cuda.empty_cache()
    options._timeout, options.group_name = timedelta(seconds=timeout), OWN_GROUP + name
    return type(theirs)(store, ranks.index(group.rank()), len(ranks), options, **named)


def never_destroy(item: object) -> None:
    """Keeps the object alive, even while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


def all_gather_into(backend: Any, output: torch.Tensor, value: torch.Tensor) -> dist.Work:
    if _is_overridden(backend):
        return backend.allgather_into_tensor_coalesced(
            [output], [value], _native.AllgatherOptions()
        )
    return backend._allgather_base(output, value, _native.AllgatherOptions())


def reduce_scatter_into(
    backend: Any, output: torch.Tensor, value: torch.Tensor, op: Any
) -> dist.Work:
    options = dist.ReduceScatterOptions()
    options.reduceOp = op
    if _is_overridden(backend):
        return backend.reduce_scatter_tensor_coalesced([output], [value], options)
    return backend._reduce_scatter_base(output, value, options)


def _is_overridden(backend: Any) -> bool:
    """Whether the group is written in Python, and so needs functional collectives' calls."""
    return isinstance(backend, dist.ProcessGroup) and backend.__class__ is not dist.ProcessGroup


def collectives_issued() -> dict[tuple[str, str], int]:
    """How many collectives PyTorch's Gloo and NCCL groups have issued, by name and device."""
    return {
        (name, device): backend._get_sequence_number_for_group()
        for group, name in groups().copy().items()
        for device in ("cpu", "cuda")
        if type(backend := backend_of(group, device)) is _native.ProcessGroupGloo
        or type(backend).__name__ == _NCCL_NAMES[0]
    }


def break_gloo(group: dist.ProcessGroup) -> None:
    """Makes all waits on the group fail. Gloo has no abort, but a timeout closes all its links."""
    if type(backend := backend_of(group, "cpu")) is _native.ProcessGroupGloo:
        peer, nothing = (group.rank() + 1) % group.size(), torch.empty(1, device="cpu")
        with contextlib.suppress(RuntimeError):
            backend.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def is_native(thread: threading.Thread) -> bool:
    """Whether the thread was started outside Python, as autograd's threads are."""
    return isinstance(thread, threading._DummyThread)


def seconds_compiling() -> float:
    """The time that this process has spent compiling, lazy backward graphs included."""
    spent = getattr(sys.modules.get("torch._dynamo.utils"), "cumulative_time_spent_ns", {})
    return (spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0)) / 1e9


def is_recording(device_type: str) -> bool:
    """Whether the current stream's work goes into a CUDA graph."""
    return device_type == "cuda" and torch.cuda.is_current_stream_capturing()


def allow_event_queries(device_type: str, stream: Any) -> None:
    """Lets this thread query the stream's events, as PyTorch does for NCCL's watchdog.

    Otherwise a query would make a context on GPU 0, and spoil another thread's CUDA graph.
    """
    if device_type == "cuda":
        torch.cuda.set_device(stream.device)
        if torch.version.hip:
            exchange = ctypes.CDLL("libamdhip64.so").hipThreadExchangeStreamCaptureMode
        else:
            exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
        exchange(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))


def may_replay_cuda_graphs() -> bool:
    return "torch._inductor.cudagraph_trees" in sys.modules


def release_cuda_graphs() -> None:
    """Frees Inductor's CUDA graphs. NCCL cannot close while one holds its work."""
    if may_replay_cuda_graphs():
        torch.compiler.reset()


def abort_group(group: dist.ProcessGroup | None = None) -> None:
    """Like `destroy_process_group`, without waiting for other ranks or for collectives."""
    _c10d._abort_process_group(group)


def set_timeout(group: dist.ProcessGroup, seconds: float) -> None:
    setter = getattr(dist, "set_timeout", None) or _c10d._set_pg_timeout
    setter(timedelta(seconds=seconds), group)


def is_in_bad_fork() -> bool:
    """Whether this process cannot use CUDA, because its parent had called the driver."""
    return torch.cuda._is_in_bad_fork()


def copy_each(targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    """Copies values to targets in few launches, except those that are already in place."""
    pairs = [(t, v) for t, v in zip(targets, values, strict=True) if t.data_ptr() != v.data_ptr()]
    if pairs:
        torch._foreach_copy_([target for target, _ in pairs], [value for _, value in pairs])


def add_each(targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    torch._foreach_add_(list(targets), list(values))


def norm_each(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    return list(torch._foreach_norm(list(tensors), 2, dtype=dtype))


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Those of a sparse tensor, coalesced or not."""
    return tensor._values()


def version_of(tensor: torch.Tensor | None) -> object:
    """A value that changes when the tensor is replaced or written to."""
    return None if tensor is None else (id(tensor), tensor._version)


def writes_to(tensor: torch.Tensor) -> int:
    """The tensor's version counter. Inference tensors have none, and `.data` has its own."""
    return 0 if tensor.is_inference() else tensor._version


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def tensors_using(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata) - 1


def has_cuda_kernel(op_name: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op_name, "CUDA")


def keep_when_unused(op: Any) -> None:
    torch.fx.node.has_side_effect(op)


def drop_cached_weights(module: torch.nn.Module) -> None:
    """Makes an RNN forget the weights of its last call, which it would keep alive."""
    if isinstance(module, torch.nn.RNNBase):
        module._flat_weights = [module._parameters.get(name) for name in module._flat_weights_names]


def has_forward_pre_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return module._parameters, module._modules


def never_compile_alone(function: Any, nor_callees: bool = False) -> None:
    """Stops Dynamo from giving the function its own graph. Callers still trace it."""
    frames: Any = torch._C._dynamo.eval_frame
    skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if nor_callees else usual)
    frames.set_code_exec_strategy(function.__code__, strategy)


def new_unknown_size() -> int:
    """In a fake kernel: a data-dependent size, even if the compilation captures no others."""
    shapes: Any = torch.library.get_ctx()._shape_env
    size: int = shapes.create_unbacked_symint()
    torch._check(size >= 0)
    return size
