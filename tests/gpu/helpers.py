import functools
import os

import torch
import torch.distributed as dist

import comms
from comms import compat
from comms.codecs import CODECS, kernels_for
from tests import helpers
from tests.helpers import device

# With this deadline, a hang leaves time for the other tests.
on_ranks = functools.partial(helpers.on_ranks, timeout=90)


def quick_kernels(name, dtype=torch.float32):
    """Fails where the trial on first use fell back to the plain ones."""
    kernels = kernels_for(CODECS[name], torch.empty(1, dtype=dtype, device=device()))
    assert type(kernels).__name__ == "GpuKernels"
    return kernels


def join_over_nccl():
    """NCCL lets ranks share a GPU if it takes them for separate hosts. They talk over loopback."""
    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.PrefixStore("nccl", compat.default_store())
    dist.destroy_process_group()
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    # On an NVLink fabric, NCCL would join these hosts into one again, with one GPU in it twice.
    os.environ["NCCL_MNNVL_ENABLE"] = "0"
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size)


def over_nccl(*programs):
    join_over_nccl()
    with comms.init_comms():
        for program in programs:
            program()
