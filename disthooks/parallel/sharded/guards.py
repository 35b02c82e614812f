"""Refuses the uses of a model for which sharding would silently change the values."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from comms import compat
from comms.compat import autograd
from comms.training.replicas.gradient import by_parameter
from disthooks.compat import tracing
from disthooks.parallel.sharded.directory import is_sharded


def require_shardable(model: nn.Module, parameters: dict[str, nn.Parameter]) -> None:
    for name, module in model.named_modules(prefix="model"):
        if (
            isinstance(module, torch.jit.ScriptModule)
            and next(module.parameters(), None) is not None
        ):
            raise ValueError(f"{name} is TorchScript, whose weights cannot be sharded")
    for name, parameter in parameters.items():
        if id(parameter) in by_parameter:
            raise ValueError(f"data_parallel was already applied to {name}, without shard=True")
        if type(parameter) not in (nn.Parameter, DTensor) or parameter.layout != torch.strided:
            kind = (
                type(parameter).__name__ if parameter.layout == torch.strided else "sparse tensor"
            )
            raise ValueError(f"{name} is a {kind}, which cannot be sharded")
        if autograd.tensor_hooks(parameter) or autograd.gradient_is_read_at_once(parameter):
            raise ValueError(
                f"{name} has a hook, but sharding makes a new parameter: register it afterwards"
            )
    _require_apart(parameters, dict(_other_tensors(model)))


def _other_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_buffers()
    for prefix, module in model.named_modules():
        # A hook like `spectral_norm`'s makes its attribute anew for each call.
        for name, item in () if compat.has_forward_pre_hooks(module) else vars(module).items():
            if isinstance(item, Tensor):
                yield f"{prefix}.{name}".lstrip("."), item


def _require_apart(parameters: dict[str, nn.Parameter], others: dict[str, Tensor]) -> None:
    spans = sorted(
        (*span, name) for name, each in (others | parameters).items() if (span := _span(each))
    )
    for index, (storage, _, end, name) in enumerate(spans):
        for other_storage, start, _, other in itertools.islice(spans, index + 1, None):
            if other_storage != storage or start >= end:
                break
            if name in parameters or other in parameters:
                raise ValueError(
                    f"{name} and {other} share memory, which sharding would separate. To tie "
                    "weights, give both modules the same Parameter"
                )


def _span(tensor: Tensor) -> tuple[int, int, int] | None:
    """The tensor's storage, and the range of bytes that it takes there."""
    local = compat.local_part(tensor)
    if local.layout != torch.strided or not local.numel():
        return None
    last = sum((size - 1) * step for size, step in zip(local.shape, local.stride(), strict=True))
    start = int(local.storage_offset()) * local.itemsize
    return id(local.untyped_storage()), start, start + (last + 1) * local.itemsize


def retire(parameter: Tensor, name: str) -> None:
    """Makes any use of the whole parameter an error, since its values would be stale."""
    vars(parameter)["_replaced"] = name
    if parameter.requires_grad:  # A view of it may be left somewhere.
        parameter.register_hook(functools.partial(_refuse_stale, name))
    parameter.__class__ = _retired(type(parameter))


def _refuse_stale(name: str, gradient: object = None) -> NoReturn:
    raise RuntimeError(
        f"something still uses {name} as it was before data_parallel(shard=True) replaced it. Make "
        "optimizers after that call, and shard all modules that share the parameter in one call"
    )


@functools.cache
def _retired(own: type) -> type:
    def refuse(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> None:
        found = (each for each in tracing.leaves((args, kwargs)) if isinstance(each, cls))
        _refuse_stale(vars(next(found))["_replaced"])

    return type("Replaced", (own,), {"__slots__": (), "__torch_function__": classmethod(refuse)})


def install() -> None:
    register_optimizer_step_post_hook(_count_step_as_write)


def _count_step_as_write(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    """Raises the version counters of the stepped shards, which a fused optimizer does not."""
    if not torch.compiler.is_compiling():
        stepped = (each for group in optimizer.param_groups for each in group["params"])
        ours = [each for each in stepped if each.grad is not None and is_sharded(each)]
        torch.autograd.graph.increment_version(ours)
