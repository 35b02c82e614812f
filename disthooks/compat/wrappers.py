"""The insides of DDP and FSDP2: their hooks, and what their collectives hold."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from comms import compat
from disthooks.compat import events
from disthooks.compat.private import fsdp_collectives

StockAllGather: Any = fsdp_collectives.DefaultAllGather
StockReduceScatter: Any = fsdp_collectives.DefaultReduceScatter
STOCK_COLLECTIVES = (StockAllGather, StockReduceScatter)
register_comm_hook = dist._register_comm_hook  # unlike DDP's method, it leaves nothing in a pickle
_register_builtin_comm_hook = dist._register_builtin_comm_hook
_BUILT_IN_HOOKS = {
    dist.BuiltinCommHookType.ALLREDUCE: default_hooks.allreduce_hook,
    dist.BuiltinCommHookType.FP16_COMPRESS: default_hooks.fp16_compress_hook,
}
CommHook = Callable[[dist.ProcessGroup, dist.GradBucket], Any]


@functools.cache
def on_comm_hook(takes: Callable[[Any, CommHook, str], bool]) -> None:
    """DDP allows one hook. `takes` gets the reducer, each later hook and its name, and may keep it.

    For a hook that is written in C++, it gets the Python function that does the same.
    """

    def register(reducer: Any, state: Any, comm_hook: Any) -> None:
        name = getattr(comm_hook, "__qualname__", repr(comm_hook))
        if not takes(reducer, lambda _, bucket: comm_hook(state, bucket), name):
            register_comm_hook(reducer, state, comm_hook)

    def register_built_in(reducer: Any, comm_hook_type: Any) -> None:
        hook = _BUILT_IN_HOOKS.get(comm_hook_type)
        if not (hook and takes(reducer, hook, str(comm_hook_type))):
            _register_builtin_comm_hook(reducer, comm_hook_type)

    dist._register_comm_hook = register
    dist._register_builtin_comm_hook = register_built_in


def comm_hook_of(ddp: Any) -> str:
    """The name of a hook that was registered through DDP's own methods, or ""."""
    return str(ddp._get_ddp_logging_data().get("comm_hook", ""))


def steps_in_backward(ddp: Any) -> bool:
    """Whether DDP's first forward pass registers a hook that runs the optimizer."""
    return any(hasattr(each, "_in_backward_optimizers") for each in ddp._module_parameters)


def inside_ddp() -> Literal["plain", "hooked"] | None:
    """Whether this is within the forward of a DDP model, and whether that has a hook."""
    ddp = DistributedDataParallel._get_active_ddp_module()
    return None if ddp is None else "hooked" if comm_hook_of(ddp) else "plain"


def has_reducer(ddp: Any) -> bool:
    """Whether its gradients go through the buckets that a communication hook gets."""
    return hasattr(ddp, "reducer") and not ddp._use_python_reducer


def counts_joined_ranks(ddp: Any) -> bool:
    return not ddp._join_config.enable or getattr(ddp, "_divide_by_initial_world_size", True)


class _Broadcast:
    """Stands in for a method of one DDP model. A pickle gets the method itself."""

    def __init__(self, ddp: Any, ours: Callable[[list[Tensor], int, Any], None]) -> None:
        self._ddp, self._ours = ddp, ours

    @compat.without_dynamo
    def __call__(self, tensors: list[Tensor], size: int, authoritative_rank: int = 0) -> None:
        stock = functools.partial(self._stock(), self._ddp(), tensors, size, authoritative_rank)
        self._ours(tensors, authoritative_rank, stock)

    def _stock(self) -> Any:
        return type(self._ddp())._distributed_broadcast_coalesced

    def __reduce__(self) -> Any:
        return functools.partial, (self._stock(), self._ddp())


def carry_buffers(ddp: Any, ours: Callable[[list[Tensor], int, Any], None]) -> None:
    """`ours` gets the buffers, their source, and a function that broadcasts them as DDP would."""
    ddp._distributed_broadcast_coalesced = _Broadcast(weakref.ref(ddp), ours)


class ShardSet:
    """The parameters that FSDP2 gathers together. It calls that a parameter group."""

    def __init__(self, group: Any) -> None:
        self.stock, self.parameters = group, group.fsdp_params
        self.device = group.device
        self.process_group: Any = events.shard_group_of(group)
        replicas = getattr(group.mesh_info, "replicate_process_group", None)
        self.is_replicated = replicas is not None and replicas.size() > 1

    @property
    def collectives(self) -> tuple[Any, Any]:
        return self.stock._all_gather_comm, self.stock._reduce_scatter_comm

    @collectives.setter
    def collectives(self, both: tuple[Any, Any]) -> None:
        """The public setters refuse a module with several sets."""
        self.stock._all_gather_comm, self.stock._reduce_scatter_comm = both

    def places(self) -> Iterator[list[tuple[nn.Module, str]]]:
        """For each parameter, the modules that have it, and its name in them."""
        for info in (each._module_info for each in self.parameters):
            shared = zip(info.shared_modules, info.shared_param_names, strict=True)
            yield [(info.module, info.param_name), *shared]

    def shard_shapes(self) -> list[tuple[int, ...]]:
        return [tuple(each.padded_sharded_param_size) for each in self.parameters]

    def before_reducing(self, listener: Callable[[list[bool]], None]) -> None:
        """Tells which parameters have a piece in the next reduce-scatter."""
        group = self.stock
        post_backward = functools.partial(type(group).post_backward, group)

        def has_gradient(each: Any) -> bool:
            if (whole := getattr(each, "_unsharded_param", None)) is None:
                return False
            zeros = getattr(group, "reduce_scatter_unused_params", False) and whole.requires_grad
            return zeros or whole.grad is not None or each.unsharded_accumulated_grad is not None

        @compat.without_dynamo
        def announced(*args: Any) -> None:
            listener(list(map(has_gradient, self.parameters)))
            post_backward(*args)

        group.post_backward = announced

    def restore(self) -> None:
        """Gives the set PyTorch's own collectives again, and undoes `before_reducing`."""
        self.collectives = StockAllGather(), StockReduceScatter()
        vars(self.stock).pop("post_backward", None)


def shard_sets(model: nn.Module) -> list[ShardSet]:
    states = [m._get_fsdp_state() for m in model.modules() if isinstance(m, FSDPModule)]
    found: list[Any] = []
    for state in dict.fromkeys(states):  # Before torch 2.12, a module has one set at most.
        several = getattr(state, "_fsdp_param_groups", None)
        found += [state._fsdp_param_group] if several is None else several
    return [ShardSet(group) for group in found if group]
