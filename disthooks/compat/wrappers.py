"""The insides of DDP and FSDP2: when a model first runs, and what its collectives hold."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from comms import compat
from disthooks.compat.private import FSDPState, fsdp_collectives

StockAllGather: Any = fsdp_collectives.DefaultAllGather
StockReduceScatter: Any = fsdp_collectives.DefaultReduceScatter
STOCK_COLLECTIVES = (StockAllGather, StockReduceScatter)
register_comm_hook = dist._register_comm_hook  # unlike DDP's method, it leaves nothing in a pickle


def on_first_forward(listener: Callable[[nn.Module], object]) -> None:
    """For the rest of the process, hear of each DDP model and FSDP2 root before it communicates.

    By then the script has given it any hook of its own. PyTorch has no extension point for this.
    """
    _follow(DistributedDataParallel, "_lazy_init", listener)
    _follow(FSDPState, "_init_fqns", lambda state: listener(state._modules[0]))
    _follow(
        DistributedDataParallel, "__setstate__", lambda ddp: vars(ddp).update(_lazy_init_ran=False)
    )


def _follow(owner: type, name: str, listener: Callable[[Any], object]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def followed(self: Any, *args: Any) -> None:
        method(self, *args)
        listener(self)

    setattr(owner, name, compat.without_dynamo(followed))


def on_comm_hook(takes: Callable[[Any, Any, Any], bool]) -> None:
    """DDP allows one hook. `takes` gets the reducer, state and hook of each, and may keep it."""

    def register(reducer: Any, state: Any, hook: Any) -> None:
        if not takes(reducer, state, hook):
            register_comm_hook(reducer, state, hook)

    dist._register_comm_hook = register  # type: ignore[assignment]


def comm_hook_of(ddp: Any) -> str:
    """The name of a hook that was registered through DDP's own methods, or ""."""
    return str(ddp._get_ddp_logging_data().get("comm_hook", ""))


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
        self._group, self.parameters = group, group.fsdp_params
        self.device = group.device
        self.process_group: Any = getattr(group.mesh_info, "shard_process_group", None)
        replicas = getattr(group.mesh_info, "replicate_process_group", None)
        self.is_replicated = replicas is not None and replicas.size() > 1

    @property
    def collectives(self) -> tuple[Any, Any]:
        return self._group._all_gather_comm, self._group._reduce_scatter_comm

    @collectives.setter
    def collectives(self, both: tuple[Any, Any]) -> None:
        """The public setters refuse a module with several sets."""
        self._group._all_gather_comm, self._group._reduce_scatter_comm = both

    def places(self) -> Iterator[list[tuple[nn.Module, str]]]:
        """For each parameter, the modules that have it, and its name in them."""
        for info in (each._module_info for each in self.parameters):
            shared = zip(info.shared_modules, info.shared_param_names, strict=True)
            yield [(info.module, info.param_name), *shared]

    def shard_shapes(self) -> list[tuple[int, ...]]:
        return [tuple(each.padded_sharded_param_size) for each in self.parameters]

    def before_reducing(self, listener: Callable[[list[bool]], None]) -> None:
        """Tells which parameters have a piece in the next reduce-scatter."""
        group = self._group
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


def shard_sets(model: nn.Module) -> list[ShardSet]:
    states = [m._get_fsdp_state() for m in model.modules() if isinstance(m, FSDPModule)]
    found: list[Any] = []
    for state in dict.fromkeys(states):  # Before torch 2.12, a module has one set at most.
        several = getattr(state, "_fsdp_param_groups", None)
        found += [state._fsdp_param_group] if several is None else several
    return [ShardSet(group) for group in found if group]
