"""The codecs on one GPU, in one process."""

import pytest
import torch

from comms.codecs import CODECS, DTYPES, tiling_of
from comms.codecs.cpu import CpuKernels
from tests.codec_cases import assert_same_bits, round_trip
from tests.gpu.helpers import quick_kernels
from tests.helpers import device, relative_error


@pytest.mark.parametrize("name", CODECS)
def test_the_codecs_give_the_bits_of_the_cpu(name):
    kernels, *_ = (quick_kernels(name, dtype) for dtype in DTYPES)
    assert_same_bits(kernels, CpuKernels(CODECS[name]), device(), tallest=1100)


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_a_round_trip_past_2_31_bytes(name, shape=(264_000, 8192)):
    """It takes 16 GiB. Both the values and, for int8, the encoded bytes number more than 2^31."""
    kernels = quick_kernels(name, torch.bfloat16)
    x = torch.randn(shape, dtype=torch.bfloat16, device=device())
    (result,) = round_trip(kernels, [x])
    for part, decoded in zip(x.split(4096), result.split(4096), strict=True):  # whole tiles
        assert torch.equal(round_trip(kernels, [part])[0], decoded)
    assert relative_error(result[-100:], x[-100:]) < {"int8": 0.008, "int4": 0.135}[name]


@pytest.mark.parametrize("name", CODECS)
def test_the_codecs_replay_in_a_cuda_graph(name):
    kernels = quick_kernels(name)
    shapes = [(9000,), (3,), (100, 700)]
    tensors, tiling = (
        [torch.randn(s, device=device()) for s in shapes],
        tiling_of(kernels.codec, shapes),
    )

    def both_hops():
        terms = [kernels.encode(tiling, tensors, factor) for factor in (0.25, 0.75)]
        kernels.recode(tiling, tiling.whole, terms, total := torch.empty_like(terms[0]))
        return kernels.decode(tiling, [total], shapes, torch.float32)

    both_hops()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        recorded = both_hops()
    for _ in range(2):
        for each in tensors:
            each.normal_()
        graph.replay()
        torch.testing.assert_close(recorded, both_hops(), rtol=0, atol=0)
