"""The insides of DDP and FSDP2: their hooks, and what their collectives hold."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from comms import compat
from disthooks.compat import events
from disthooks.compat.private import fsdp_collectives

register_comm_hook = dist._register_comm_hook  # unlike DDP's method, it leaves nothing in a pickle
PREFIXES = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")  # of wrapped modules' names
CommHook = Callable[[dist.GradBucket], Any]
Context = contextlib.AbstractContextManager[None]


@functools.cache
def on_comm_hook(takes: Callable[[Any, CommHook, str], bool]) -> None:
    """DDP allows one hook. `takes` gets the reducer, a later hook and its name, and may keep it."""

    def register(reducer: Any, state: Any, comm_hook: Any) -> None:
        name = getattr(comm_hook, "__qualname__", repr(comm_hook))
        if not takes(reducer, functools.partial(comm_hook, state), name):
            register_comm_hook(reducer, state, comm_hook)

    dist._register_comm_hook = register
    events.use_hooks_in_python(events.import_now)


def ddp_models(model: nn.Module) -> Iterator[tuple[Any, nn.Module]]:
    """Each DDP model, with the module that names its parameters. `replicate` hides its own."""
    replicate = sys.modules.get(events.REPLICATE)
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            yield module, module.module
        elif replicate and isinstance(module, replicate.DDP):
            state = replicate.replicate.state(module)
            yield from [(state._ddp, module)] if hasattr(state, "_ddp") else []


def comm_hook_of(ddp: Any) -> str:
    """The name of a hook that was registered through DDP's own methods, or ""."""
    return str(ddp._get_ddp_logging_data().get("comm_hook", ""))


def python_hooks_of(ddp: Any) -> list[str]:
    """Unlike `comm_hook_of`, it takes no lock of the reducer's, and so works in a backward pass."""
    return [getattr(hook, "__qualname__", "") for hook, _ in ddp._comm_hooks]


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


class ShardSet:
    """The parameters that FSDP2 gathers together. It calls that a parameter group."""

    def __init__(self, group: Any) -> None:
        self.stock, self.parameters, self.device = group, group.fsdp_params, group.device
        self.shard_group, self.replica_group = events.groups_of(group)

    def has_own_collectives(self) -> bool:
        kinds = type(self.stock._all_gather_comm), type(self.stock._reduce_scatter_comm)
        return kinds != (fsdp_collectives.DefaultAllGather, fsdp_collectives.DefaultReduceScatter)

    @property
    def premultiplier(self) -> float:
        """The factor that FSDP2 gives to `ReduceOp.PREMUL_SUM`, if it uses that."""
        return 1 / (getattr(self.stock, "gradient_divide_factor", None) or 1)

    def places(self) -> Iterator[list[tuple[nn.Module, str]]]:
        """For each parameter, the modules that have it, and its name in them."""
        for info in (each._module_info for each in self.parameters):
            shared = zip(info.shared_modules, info.shared_param_names, strict=True)
            yield [(info.module, info.param_name), *shared]

    def averages_replicas(self) -> bool:
        """Whether the running backward pass gives all replicas the same gradients."""
        group = self.stock
        return bool(group.reduce_grads and group.all_reduce_grads and not group._all_reduce_hook)

    def shards(self) -> list[Tensor]:
        return [each.sharded_param for each in self.parameters]

    def shard_shapes(self) -> list[tuple[int, ...]]:
        return [tuple(each.padded_sharded_param_size) for each in self.parameters]

    def surround(
        self, gathering: Callable[[], Context], reducing: Callable[[tuple[bool, ...]], Context]
    ) -> None:
        """`reducing` is told which parameters have a gradient, and so a piece of the buffer."""
        group, kind = self.stock, type(self.stock)
        # There, a prefetch overlaps other work only if it is asynchronous.
        is_on_cpu = self.device.type == "cpu" and self.shard_group is not None
        blocks_the_host = is_on_cpu and compat.is_gloo(self.shard_group, "cpu")

        def has_gradient(each: Any) -> bool:
            if (whole := getattr(each, "_unsharded_param", None)) is None:
                return False
            zeros = getattr(group, "reduce_scatter_unused_params", False) and whole.requires_grad
            return zeros or whole.grad is not None or each.unsharded_accumulated_grad is not None

        @compat.without_dynamo
        def unshard(async_op: bool = False) -> None:
            with gathering():
                kind.unshard(group, async_op or blocks_the_host)

        @compat.without_dynamo
        def post_backward(*args: Any) -> None:
            with reducing(tuple(map(has_gradient, self.parameters))):
                kind.post_backward(group, *args)

        group.unshard, group.post_backward = unshard, post_backward

    def restore(self) -> None:
        """Undoes `surround`."""
        for name in ("unshard", "post_backward"):
            vars(self.stock).pop(name, None)


def shard_sets(model: nn.Module) -> list[ShardSet]:
    states = [m._get_fsdp_state() for m in model.modules() if isinstance(m, FSDPModule)]
    found: list[Any] = []
    for state in dict.fromkeys(states):  # Before torch 2.12, a module has one set at most.
        several = getattr(state, "_fsdp_param_groups", None)
        found += [state._fsdp_param_group] if several is None else several
    return [ShardSet(group) for group in found if group]
