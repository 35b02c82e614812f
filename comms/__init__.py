"""The run time of disthooks: process groups, and the ops that rewritten graphs call.

Importing this package registers `torch.ops.comms`, which is all that an exported program needs.
"""

from comms import ops, retired  # noqa: F401
from comms.ddp import ddp_hook
from comms.eager import all_reduce
from comms.errors import PeerError, RankMismatchError
from comms.world import World, init_comms

__all__ = ["PeerError", "RankMismatchError", "World", "all_reduce", "ddp_hook", "init_comms"]
