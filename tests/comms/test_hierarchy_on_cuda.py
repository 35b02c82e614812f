"""The route between hosts on fake CUDA tensors, with the calls that NCCL would get."""

from collections import Counter

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from comms.codecs import CODECS
from comms.transport.backend import Backend
from comms.transport.hierarchical import Hierarchical, Hierarchy
from comms.transport.lanes import Lanes
from tests.codec_cases import WithoutDeviceGuards

VALUES = 16 << 20


class Nccl:
    """Counts what one rank of a communicator sends to each other rank of the job, as a ring."""

    def __init__(self, ranks, rank, links):
        self.ranks, self.me, self.links = ranks, rank, links

    def rank(self):
        return self.ranks.index(self.me)

    def size(self):
        return len(self.ranks)

    def _allgather_base(self, output, value, options):
        self._ring(value, output)

    def _reduce_scatter_base(self, output, value, options):
        self._ring(output, value)

    def _ring(self, part, whole):
        assert part.is_cuda and part.is_contiguous() and whole.is_contiguous()
        assert whole.nbytes == self.size() * part.nbytes
        self.links[self.me, self.ranks[self.rank() - 1]] += whole.nbytes - part.nbytes

    def alltoall_base(self, output, value, received, sent, options):
        assert value.is_cuda and (len(output), len(value)) == (sum(received), sum(sent))
        for peer, count in zip(self.ranks, sent, strict=True):
            self.links[self.me, peer] += count * value.nbytes // len(value) * (peer != self.me)


def bytes_by_link(hosts, kind, dtype):
    """Sent by the ranks of host 1, over the whole tensor. Ranks are dealt to the hosts in turn."""
    size, links = 8 * hosts, Counter()
    for rank in range(1, size, hosts):
        lanes = Lanes([each % hosts for each in range(size)], rank)
        near, far = (
            Backend(Nccl(ranks, rank, links), gloo=False, nccl=True)
            for ranks in (lanes.near, lanes.mine)
        )
        route = Hierarchical(Hierarchy(lanes, near, near, far, lambda far=far: far), CODECS["int8"])
        whole = [(VALUES // 2 // width, width) for width in (512, 1024)]
        cut = [(height // size, width) for height, width in whole]
        taken, given = {"all_gather": (cut, whole), "reduce_scatter": (whole, cut)}.get(
            kind, (whole, whole)
        )
        with FakeTensorMode(), WithoutDeviceGuards():
            inputs = [torch.empty(shape, dtype=dtype, device="cuda") for shape in taken]
            arguments = {"all_reduce": ("avg", 0, 0), "reduce_scatter": ("avg", 0)}.get(kind, (0,))
            outcome = getattr(route, kind)(inputs, *arguments)
            while not isinstance(outcome, list):
                outcome = outcome.finish()
        assert [(x.shape, x.dtype, x.is_cuda) for x in outcome] == [(s, dtype, True) for s in given]
    to_host = Counter()
    for (_, peer), nbytes in links.items():
        to_host[peer % hosts] += nbytes / (VALUES * dtype.itemsize)
    return to_host.pop(1), sum(to_host.values())


@pytest.mark.parametrize(("hosts", "dtype"), [(4, torch.bfloat16), (16, torch.float32)])
def test_only_encoded_bytes_leave_a_host_and_only_once(hosts, dtype):
    encoded = (1 + 1 / 64 + 2 / 256) / dtype.itemsize
    once = encoded * (hosts - 1) / hosts
    assert bytes_by_link(hosts, "all_reduce", dtype) == pytest.approx((14, 2 * once))
    assert bytes_by_link(hosts, "reduce_scatter", dtype) == pytest.approx((7, once))
    assert bytes_by_link(hosts, "all_gather", dtype) == pytest.approx((7 * encoded, once))
