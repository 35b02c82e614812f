"""`data_parallel`: what its replicated and its sharded form have in common."""

import functools
import sys
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from comms.dispatch.eager import member_group
from disthooks.compat import tracing
from disthooks.parallel import optimizer_hook
from disthooks.parallel.replicated.replicate import leave_to_ddp, replicate
from disthooks.parallel.sharded.directory import members
from disthooks.parallel.sharded.sharding import shard_model

M = TypeVar("M", bound=nn.Module)


def data_parallel(
    model: M,
    group: dist.ProcessGroup | None = None,
    *,
    shard: bool = False,
    reshard_after_forward: bool = True,
) -> M:
    """Average the model's gradients over `group`, and return the same model.

    The group's first rank gives all others its weights and buffers. The model gains DDP's
    `no_sync()` and `require_backward_grad_sync`. Its buffers are broadcast as DDP's are, and its
    `_ddp_params_and_buffers_to_ignore` are left alone. Call this once the model is on its device,
    and before compiling it.

    With `shard=True`, each rank keeps only its part of each parameter, as a new DTensor. So make
    the optimizer afterwards. The model may then be on the meta device. With
    `reshard_after_forward=False` as well, weights are gathered once after each update, and kept.
    """
    if not isinstance(reshard_after_forward, bool):
        raise TypeError(f"reshard_after_forward must be True or False: {reshard_after_forward!r}")
    if not (shard or reshard_after_forward):
        raise ValueError("reshard_after_forward=False needs shard=True")
    if not isinstance(model, nn.Module):
        raise TypeError(f"data_parallel takes an nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError("data_parallel takes the place of DDP: pass the model itself")
    if tracing.is_compiled(model):
        raise ValueError("the model is already compiled: use hooks.compile(data_parallel(model))")
    group = member_group(group)
    # DDP spells a parameter of the outermost module both with a dot in front and without.
    ignored = {n.removeprefix(".") for n in getattr(model, "_ddp_params_and_buffers_to_ignore", ())}
    if shard and (parameters := ignored & dict(model.named_parameters()).keys()):
        raise ValueError(
            f"{min(parameters)} is in the model's _ddp_params_and_buffers_to_ignore, but "
            "shard=True would replace it with a part of the first rank's. Shard only the other "
            "modules"
        )
    _refuse_fsdp(model, ignored)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) and name not in ignored:
            raise ValueError(f"{name} has no values yet; initialize the model before data_parallel")
    if shard:
        shard_model(model, group, ignored, keeps=not reshard_after_forward)
    else:
        replicate(model, group, ignored)
    _install_global_hooks()
    return model


@functools.cache
def _install_global_hooks() -> None:
    register_optimizer_step_pre_hook(optimizer_hook.on_step)
    nn.modules.module.register_module_module_registration_hook(_on_submodule)


def _on_submodule(owner: nn.Module, name: str, module: nn.Module | None) -> None:
    """Notices when DDP wraps one of our models."""
    if torch.compiler.is_compiling() or module is None or name != "module":
        return
    if isinstance(owner, nn.parallel.DistributedDataParallel):
        if any(each in members for each in module.modules()):
            raise ValueError(
                "DistributedDataParallel cannot wrap a model that data_parallel has sharded, which "
                "averages its own gradients: leave one of the two out"
            )
        leave_to_ddp(owner, module)


def _refuse_fsdp(model: nn.Module, ignored: set[str]) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for name, module in model.named_modules() if fsdp else ():
        if fsdp and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel):
            names = [n for n, _ in module.named_parameters(prefix=name) if n not in ignored]
            if names:
                raise ValueError(
                    f"{names[0]} is sharded by FSDP, which averages its own gradients: leave "
                    "data_parallel out"
                )
