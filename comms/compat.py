"""Every use that `comms` makes of PyTorch's private interfaces."""

import ctypes
import json
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler as _profiler
from torch.distributed import distributed_c10d as _c10d

_native: Any = torch._C._distributed_c10d
OWN_GROUP = "disthooks"

profiler: Any = _profiler  # its `_is_profiler_enabled` is read on the hot path
profiled: Any = torch._C._profiler._RecordFunctionFast  # shows as an op, with its inputs' shapes
without_dynamo = torch._disable_dynamo
without_dispatch_modes: Any = torch._C._DisableTorchDispatch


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
    return group._get_backend(torch.device(device_type))


def is_gloo(group: dist.ProcessGroup, device_type: str) -> bool:
    return isinstance(backend_of(group, device_type), _native.ProcessGroupGloo)


def is_nccl(group: dist.ProcessGroup, device_type: str) -> bool:
    return isinstance(backend_of(group, device_type), getattr(_native, "ProcessGroupNCCL", ()))


def timeout_of(group: dist.ProcessGroup) -> float:
    try:
        return float(group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    except (AttributeError, IndexError, RuntimeError):
        return 600.0


def gloo_beside(
    group: dist.ProcessGroup, device_type: str, store: dist.Store, timeout: float
) -> Any:
    """A new Gloo backend with the members and network interfaces of `group`."""
    options = _native.ProcessGroupGloo._Options()
    theirs = backend_of(group, device_type).options
    # A collective tells its peers that it is ready only once it has a thread. With Gloo's two, the
    # link stands idle between buckets while that word travels. Eight cover `overlap`'s default cap.
    options._devices, options._threads = theirs._devices, max(theirs._threads, 8)
    options._timeout = timedelta(seconds=timeout)
    options.group_name = OWN_GROUP
    return _native.ProcessGroupGloo(store, group.rank(), group.size(), options)


def abandon(backend: Any) -> None:
    """Never destroy `backend`: Gloo's destructor waits for collectives that cannot finish."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


def all_gather_into(backend: Any, output: torch.Tensor, value: torch.Tensor) -> dist.Work:
    return backend._allgather_base(output, value, _native.AllgatherOptions())


def reduce_scatter_into(
    backend: Any, output: torch.Tensor, value: torch.Tensor, op: Any
) -> dist.Work:
    options = dist.ReduceScatterOptions()
    options.reduceOp = op
    return backend._reduce_scatter_base(output, value, options)


def gloo_counters() -> dict[str, Any]:
    """What the flight recorder has seen start and finish. Cheap; it changes with any progress."""
    return dict(json.loads(_native._dump_fr_trace_json(False, False)).get("pg_status", {}))


def gloo_collectives() -> dict[str, tuple[int, str | None]]:
    """By group name: how many collectives were issued, and the kind of one still unfinished."""
    found: dict[str, tuple[int, str | None]] = {}
    for entry in json.loads(_native._dump_fr_trace_json(True, False)).get("entries", []):
        name = entry["process_group"][0]
        if name != OWN_GROUP and not entry["is_p2p"]:
            unfinished = None if entry["retired"] else entry["profiling_name"].split(":")[-1]
            found[name] = (entry["collective_seq_id"], unfinished)
    return found


def backward_id() -> int:
    """Identifies the running backward pass. -1 where none runs that would call `after_backward`."""
    traced = sys.modules.get("torch._dynamo.compiled_autograd")
    if traced is not None and traced.in_compiled_autograd_region:
        return -1
    return torch._C._current_graph_task_id()


def inside_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def keep_hook(parameter: torch.Tensor, hook: Callable[..., Any]) -> None:
    """See that `hook` is on the parameter once, and fires even after a `swap_tensors`."""
    if hook not in (parameter._backward_hooks or {}).values():
        trains = parameter.requires_grad  # A frozen one may thaw later.
        parameter.requires_grad_().register_hook(torch.utils.hooks.unserializable_hook(hook))
        parameter.requires_grad_(trains)
    parameter._backward_hooks = parameter._backward_hooks  # Its setter is what tells autograd.


def only_accumulates(parameter: torch.Tensor) -> bool:
    """Whether this backward pass adds into `.grad`, with no hook on the way but our own."""
    return len(parameter._backward_hooks or ()) <= 1 and _accumulates(parameter)


def gradient_is_read_at_once(parameter: torch.Tensor) -> bool:
    """Whether a hook or an optimizer sees `.grad` before this backward pass ends."""
    readers = parameter._post_accumulate_grad_hooks or hasattr(parameter, "_in_backward_optimizers")
    return bool(readers) and _accumulates(parameter)


def _accumulates(parameter: torch.Tensor) -> bool:
    if not parameter.requires_grad:
        return False
    try:
        node: Any = torch.autograd.graph.get_gradient_edge(parameter).node
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It is an input of `autograd.grad`.
        return False


def release_cuda_graphs() -> None:
    """NCCL does not let go of a communicator while a graph that recorded its work is alive."""
    if "torch._inductor.cudagraph_trees" in sys.modules:
        torch.compiler.reset()


def abort_group(group: dist.ProcessGroup | None = None) -> None:
    """Like `destroy_process_group`, without waiting for other ranks or for collectives."""
    _c10d._abort_process_group(group)


def set_timeout(group: dist.ProcessGroup, seconds: float) -> None:
    _c10d._set_pg_timeout(timedelta(seconds=seconds), group)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def tensors_using(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata) - 1


def has_cuda_kernel(op_name: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op_name, "CUDA")


def keep_when_unused(op: Any) -> None:
    torch.fx.node.has_side_effect(op)


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return module._parameters, module._modules
