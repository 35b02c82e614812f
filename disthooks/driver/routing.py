"""Reads from a pipeline how the collectives of a model travel, where they are in no graph."""

import functools
from collections.abc import Sequence

import torch.distributed as dist

from comms.dispatch.named import Encoding, Routing
from disthooks.graph.collectives import group_called
from disthooks.passes import Compress, SameHost
from disthooks.passes.compress import choose
from disthooks.pipeline import Step


def routing_for(steps: Sequence[Step], checked: bool, group: dist.ProcessGroup) -> Routing:
    hooks = [step.hook for step in steps if step.built_in]
    compressing = [
        hook
        for hook in hooks
        if isinstance(hook, Compress)
        and (hook.group is None or group_called(hook.group) == group.group_name)
    ]
    return Routing(
        same_host=any(isinstance(hook, SameHost) for hook in hooks),
        checked=checked,
        gradients=tuple(_encoding(c) for c in compressing if c.phase in (None, "backward")),
        # Lossy weights change the model itself, so they must be asked for by name.
        weights=tuple(_encoding(c) for c in compressing if c.phase == "forward"),
    )


def _encoding(compress: Compress) -> Encoding:
    rule = functools.partial(choose, compress, compress.phase == "forward")
    return Encoding(compress.codec, rule, int(compress.min_kb * 1024))
