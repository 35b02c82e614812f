import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from comms import codecs, fbgemm
from comms.codecs import CODECS
from comms.transport.compressed import Compressed
from tests.helpers import cpu_only, device, needs_fbgemm, relative_error

pytestmark = needs_fbgemm
BOUNDS = {"int8": 0.0075, "int4": 0.135, "bf16": 0.002}


def round_trip(name, x):
    return CODECS[name].decode(CODECS[name].encode([x.to(device())])).view(-1)[: x.numel()].cpu()


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("scale", [1e-34, 1e-10, 1e-7, 1, 1e5, 1e30, 1e37])
def test_accuracy_at_any_scale(name, scale):
    x = torch.randn(20000, generator=torch.Generator().manual_seed(0)) * scale
    decoded = round_trip(name, x)
    assert relative_error(decoded, x) < BOUNDS[name]
    assert abs((decoded.double() - x).mean()) < 0.03 * BOUNDS[name] * scale  # no bias


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("dtype", codecs.DTYPES)
def test_zeros_stay_zero_and_poison_stays_poison(name, dtype):
    x = torch.randn(5 * 256 + 3).to(dtype)
    x[::3], x[1024:1280] = 0, 0
    x[1], x[301], x[601] = float("nan"), float("inf"), -float("inf")
    decoded = round_trip(name, x)
    assert not decoded[[1, 301, 601]].isfinite().any()
    assert not decoded[768:][x[768:] == 0].any()
    assert relative_error(decoded[768:], x[768:]) < 1.3 * BOUNDS[name]


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_the_cpu_kernels_give_the_bits_of_the_portable_code(name, monkeypatch):
    monkeypatch.setattr(codecs, "_BLOCK_ROWS", 3)
    pieces = [torch.randn(1000) * 1e-20, torch.zeros(3), torch.zeros(0), torch.randn(512) * 1e20]

    def bits():
        terms = [CODECS[name].encode(pieces, factor, multiple=4) for factor in (1 / 3, 2 / 3)]
        sums = [torch.full((len(piece) + 1,), 7.0) for piece in pieces]
        CODECS[name].sum_into([each[:-1] for each in sums], terms)
        assert terms[0].shape == (8, CODECS[name].row_bytes)
        assert [each[-1] for each in sums] == [7] * 4
        assert relative_error(sums[0][:-1], pieces[0]) < BOUNDS[name] * 1.1
        return *terms, *sums

    assert codecs._cpu_kernels()
    quick = bits()
    monkeypatch.setattr(codecs, "_cpu_kernels", lambda: None)
    torch.testing.assert_close(quick, bits(), rtol=0, atol=0)


class WithoutDeviceGuards(torch.overrides.TorchFunctionMode):
    """A CPU build's bindings of these three want a CUDA device. The ops behind them do not."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            return torch.ops.aten.copy_(*args)
        if function is torch.Tensor.contiguous:
            return torch.ops.aten.clone(*args, memory_format=torch.contiguous_format)
        if function is not torch.Tensor.__getitem__:
            return function(*args, **(kwargs or {}))
        tensor, index = args
        for dim, part in reversed(list(enumerate(index if isinstance(index, tuple) else [index]))):
            is_slice = isinstance(part, slice)
            tensor = (
                torch.ops.aten.slice(tensor, dim, part.start, part.stop)
                if is_slice
                else tensor.select(dim, part)
            )
        return tensor


class FakeWire:
    """Gives results of the right shape. Nothing can carry fake tensors."""

    rank = 1

    def __init__(self, size):
        self.size = size

    def all_gather(self, inputs, tag):
        return [inputs[0].new_empty(self.size * len(inputs[0]), *inputs[0].shape[1:])]

    def all_to_all(self, value, received, sent, tag, donated):
        assert value.dtype == torch.uint8
        assert value.is_contiguous()
        return [value.new_empty(sum(received), *value.shape[1:])]


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize(
    ("dtype", "size"), [*itertools.product(codecs.DTYPES, [2, 8]), (torch.bfloat16, 64)]
)
def test_no_value_is_read_on_the_host(name, dtype, size):
    """A fake CUDA tensor has no values, so `.item()` or a branch on one would raise."""
    CODECS[name].require()
    transport = Compressed(FakeWire(size), CODECS[name], 0)
    with FakeTensorMode(), WithoutDeviceGuards():
        inputs = [torch.empty(size, n, dtype=dtype, device="cuda") for n in (300, 7)]
        results = [
            *transport.all_reduce(inputs, "avg", 0, 0),
            *transport.all_gather(inputs, 0),
            *transport.reduce_scatter(inputs, "sum", 0),
            *transport.all_to_all(inputs[0], [2, 1, *[2] * (size - 2)], [1] * size, 0, 0),
        ]
    assert [len(result) for result in results] == [size, size, size**2, size**2, 1, 1, 2 * size - 1]
    assert {(result.device.type, result.dtype) for result in results} == {("cuda", dtype)}


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_a_tensor_beyond_32_bit_indices_goes_in_blocks(name, monkeypatch):
    assert 2**31 - 1000 < codecs._MAX_ROWS * CODECS["int8"].row_bytes < 2**31
    x = torch.randn(2000)
    at_once = round_trip(name, x)
    monkeypatch.setattr(codecs, "_MAX_ROWS", 3)
    with torch.profiler.profile() as profile:
        assert torch.equal(round_trip(name, x), at_once)
    assert len([event for event in profile.events() if "Rowwise" in event.name]) == 6


@cpu_only
def test_the_cpu_build_on_a_gpu_gives_the_install_command():
    with pytest.raises(ImportError, match=r"no GPU kernels(.|\n)*pip install fbgemm-gpu==1"):
        fbgemm.kernels(gpu=True)
