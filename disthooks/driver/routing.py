"""Reads from a pipeline how a DDP or FSDP2 model's collectives are to travel."""

import functools

import torch.distributed as dist

from comms.dispatch.named import Encoding, Routing
from disthooks.driver.runner import Settings
from disthooks.graph.collectives import group_called
from disthooks.passes import Compress, SameHost
from disthooks.passes.compress import choose


def routing_for(settings: Settings, group: dist.ProcessGroup) -> Routing:
    hooks = [step.hook for step in settings.steps if step.built_in]
    compressing = [
        hook
        for hook in hooks
        if isinstance(hook, Compress)
        and (hook.group is None or group_called(hook.group) == group.group_name)
    ]
    return Routing(
        same_host=any(isinstance(hook, SameHost) for hook in hooks),
        checked=settings.check_ranks,
        gradients=tuple(_encoding(c) for c in compressing if c.phase in (None, "backward")),
        # Lossy weights change the model itself, so they must be asked for by name.
        weights=tuple(_encoding(c) for c in compressing if c.phase == "forward"),
    )


def _encoding(compress: Compress) -> Encoding:
    rule = functools.partial(choose, compress, compress.phase == "forward")
    return Encoding(compress.codec, rule, int(compress.min_kb * 1024))
