"""The run time of disthooks: process groups, and the ops that rewritten graphs call.

Importing this package registers `torch.ops.comms`, which is all that an exported program needs.
"""

from comms.codecs import codec_dtypes
from comms.dispatch import ops
from comms.dispatch.all_reduce import all_reduce
from comms.dispatch.plain import kernel  # noqa: F401
from comms.dispatch.sizes import unknown_size
from comms.errors import PeerError, RankMismatchError
from comms.job.world import World, init_comms
from comms.training import shards  # noqa: F401
from comms.training.ddp import ddp_hook
from comms.watch import hangs, warnings  # noqa: F401

__all__ = [
    "PeerError",
    "RankMismatchError",
    "World",
    "all_reduce",
    "codec_dtypes",
    "ddp_hook",
    "init_comms",
    "unknown_size",
]

# Stored programs name this identity: a strict `torch.export` of a `data_parallel` model once put it
# on each parameter. PyTorch reads those files itself, so we cannot migrate them.
ops.library.define(
    "parameter(Tensor(a) parameter, str name, str group, bool accumulates) -> Tensor(a)"
)
ops.library.impl(
    "parameter", lambda weight, *_: weight.view_as(weight), "CompositeImplicitAutograd"
)
