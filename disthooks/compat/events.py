"""Tells a listener when PyTorch compiles, and when a DDP or FSDP2 model is made or first used.

PyTorch has no extension point for these. This file imports none of its modules: each function
takes `after_import`, which calls back with a module once that has been imported.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from disthooks.compat import COMPILER_MODULE

AfterImport = Callable[[str, Callable[[Any], object]], object]
Listener = Callable[[Any], object]
_DDP = "torch.nn.parallel.distributed"
REPLICATE = "torch.distributed._composable.replicate"
_FSDP = "torch.distributed.fsdp._fully_shard"


def import_now(name: str, listener: Listener) -> None:
    """An `AfterImport` that does not wait."""
    listener(importlib.import_module(name))


def before_compiling(after_import: AfterImport, listener: Callable[[], object]) -> None:
    """Calls `listener` ahead of each frame that Dynamo traces, and each graph for Inductor."""

    def precede(name: str, module: Any) -> None:
        function = getattr(module, name)

        @functools.wraps(function)
        def preceded(*args: Any, **kwargs: Any) -> Any:
            listener()
            return function(*args, **kwargs)

        setattr(module, name, preceded)

    after_import("torch._dynamo.convert_frame", functools.partial(precede, "_compile"))
    after_import(COMPILER_MODULE, functools.partial(precede, "compile_fx"))


def on_construction(after_import: AfterImport, ddp: Listener, shard_set: Listener) -> None:
    """The listeners get each new DDP model, except a copy, and each new set of FSDP2's shards."""

    def unless_copied(model: Any) -> None:
        if "_lazy_init_ran" not in vars(model):
            ddp(model)

    after_import(
        _DDP, lambda m: _follow(m.DistributedDataParallel, "_ddp_init_helper", unless_copied)
    )
    after_import(
        f"{_FSDP}._fsdp_param_group", lambda m: _follow(m.FSDPParamGroup, "__init__", shard_set)
    )


def on_first_use(after_import: AfterImport, listener: Listener) -> None:
    """`listener` gets each DDP model and FSDP2 root before it communicates, perhaps twice.

    By then the script has usually given the model any hook of its own.
    """

    def follow_ddp(module: Any) -> None:
        kind = module.DistributedDataParallel
        _follow(kind, "_lazy_init", listener)
        _follow(kind, "join_hook", listener)  # A rank with no data runs no forward pass.
        _follow(kind, "__setstate__", lambda ddp: setattr(ddp, "_lazy_init_ran", False))

    def follow_fsdp(module: Any) -> None:
        _follow(module.FSDPState, "_init_fqns", lambda state: listener(state._modules[0]))

    def follow_replicate(module: Any) -> None:
        _follow(module._ReplicateState, "lazy_init", lambda state: listener(state.module))

    after_import(_DDP, follow_ddp)
    after_import(REPLICATE, follow_replicate)
    after_import(f"{_FSDP}._fsdp_state", follow_fsdp)


def use_hooks_in_python(after_import: AfterImport) -> None:
    """Has DDP take the Python forms of its two built-in communication hooks.

    Those in C++ cannot read a future that Python has made, and cannot take over from our hook.
    """

    def register(ddp: Any, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        hook = getattr(default_hooks, f"{comm_hook_type.name.lower()}_hook")
        ddp.register_comm_hook(ddp.process_group, hook)

    after_import(
        _DDP, lambda m: setattr(m.DistributedDataParallel, "_register_builtin_comm_hook", register)
    )


def groups_of(shard_set: Any) -> tuple[Any, Any]:
    """The groups that FSDP2 shards and replicates a set of parameters over. Either may be None."""
    info = shard_set.mesh_info
    return getattr(info, "shard_process_group", None), getattr(
        info, "replicate_process_group", None
    )


def layout_of(shard_set: Any) -> tuple[object, ...]:
    """The name and the shape of each parameter in a parameter group of FSDP2."""
    return tuple((p._module_info.param_name, *p._orig_size) for p in shard_set.fsdp_params)


def _follow(owner: type, name: str, listener: Listener) -> None:
    from comms import compat

    method = getattr(owner, name)

    @functools.wraps(method)
    def followed(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        listener(self)
        return result

    setattr(owner, name, compat.without_dynamo(followed))
