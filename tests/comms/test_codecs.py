import ctypes
import itertools
import resource
import sys
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from comms import codecs, fbgemm, native
from comms.codecs import CODECS, buffers, choice, kernels_for, tiling_of
from comms.codecs.cpu import CpuKernels
from comms.codecs.plain import PlainKernels
from tests import codec_cases
from tests.codec_cases import (
    WithoutDeviceGuards,
    adam_error_and_bias,
    assert_same_bits,
    compressed_among,
    lopsided,
)
from tests.helpers import cpu_only, device, needs_fbgemm, relative_error

pytestmark = needs_fbgemm
BOUNDS = {"int8": 0.0075, "int4": 0.135, "bf16": 0.002}


def round_trip(name, x):
    kernels = kernels_for(CODECS[name], x := x.to(device()))
    assert not isinstance(kernels, PlainKernels)
    return codec_cases.round_trip(kernels, [x])[0].cpu()


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("scale", [1e-34, 1e-10, 1e-7, 1, 1e5, 1e30, 1e37])
@pytest.mark.parametrize("shape", [(20000,), (70, 300)])
def test_accuracy_at_any_scale(name, scale, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * scale
    decoded = round_trip(name, x)
    assert relative_error(decoded, x) < BOUNDS[name]
    assert abs((decoded.double() - x).mean()) < 0.03 * BOUNDS[name] * scale  # no bias


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_a_power_of_two_changes_nothing_but_the_exponents(name):
    x = lopsided((100, 300), 0)
    for scale in (2.0**-40, 2.0**60):
        assert torch.equal(round_trip(name, x * scale), round_trip(name, x) * scale)


@pytest.mark.parametrize("name,most", [("int8", 0.015), ("int4", 0.22)])
@pytest.mark.parametrize("shape", [(1000, 768), (96, 32, 3, 3), (40, 1000), (4, 100, 256), (5000,)])
def test_adam_feels_little_of_large_rows_and_columns(name, most, shape):
    rows = (shape[0] * shape[1], shape[2]) if len(shape) == 3 else shape  # a stack of experts
    exact = [lopsided(rows if len(shape) > 1 else (1, *shape), step) for step in range(8)]
    lossy = [round_trip(name, each.view(shape)) for each in exact]
    error, bias = adam_error_and_bias(lossy, exact)
    # Each value of a vector is its column's largest, so it lies near the last code, and below it.
    assert error < most and abs(bias) < most / (20 if len(shape) > 1 else 10)


@pytest.mark.parametrize("name", ["int8", "int4"])
@pytest.mark.parametrize("case", ["one large row", "half of the rows", "an output layer's bias"])
def test_spikes_in_small_rows_spare_the_large_ones(name, case):
    """The bar is one scale for each row of 256, in which no row can harm another."""
    chance = torch.Generator().manual_seed(0)
    x = torch.randn(64, 256, generator=chance)
    if case == "one large row":
        x[1:] = 1e-9 * x[1:] + 1e-6 * torch.eye(63, 256)
    elif case == "half of the rows":
        x[32:] = 1e-3 * x[32:] + torch.eye(32, 256)
    else:
        shares = (1 / torch.arange(1, 51_201)) / (1 / torch.arange(1, 51_201)).sum()
        tokens = torch.multinomial(shares, 256, replacement=True, generator=chance)
        x = shares - tokens.bincount(minlength=len(shares)) / 256
    step = x.view(-1, 256).abs().amax(1, keepdim=True) / (CODECS[name].levels - 1)
    by_rows = ((x.view(-1, 256) / step).round() * step).view(x.shape)
    assert relative_error(round_trip(name, x), x) < relative_error(by_rows, x)


@pytest.mark.parametrize("name,most", [("int8", 0.02), ("int4", 0.3)])
@pytest.mark.parametrize("width", [4, 8, 12])
def test_the_rows_of_a_narrow_matrix_do_not_drown_each_other(name, most, width):
    exact = [lopsided((4000, width), step) for step in range(8)]
    error, bias = adam_error_and_bias([round_trip(name, each) for each in exact], exact)
    assert error < most and abs(bias) < most / 10


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("dtype", codecs.DTYPES)
def test_zeros_stay_zero_and_poison_stays_poison(name, dtype):
    x = torch.randn(70, 300).to(dtype)
    x.view(-1)[::7], x[10:30], x[:, 40:90], x[64:, 256:] = 0, 0, 0, 0
    x[0, 1], x[1, 101], x[2, 299] = float("nan"), float("inf"), -float("inf")
    decoded = round_trip(name, x)
    assert not decoded[~x.isfinite()].isfinite().any()
    assert not decoded[3:][x[3:] == 0].any()
    assert relative_error(decoded[3:], x[3:]) < 1.1 * BOUNDS[name]  # The other rows are unharmed.


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (9, 1), (1, 1, 9), (7, 3), (6, 1, 3, 3)])
def test_small_and_empty_tensors(name, shape):
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 1
    torch.testing.assert_close(round_trip(name, x), x, rtol=0, atol=4 * BOUNDS[name])


@pytest.mark.parametrize("name", CODECS)
def test_the_cpu_kernels_give_the_bits_of_the_plain_ones(name, monkeypatch):
    CODECS[name].require()
    monkeypatch.setattr(codecs.plain, "_SLAB_VALUES", 100_000)
    # Tall enough for many slabs, and for sums that bypass the cache.
    assert_same_bits(CpuKernels(CODECS[name]), PlainKernels(CODECS[name]), tallest=1100)


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_every_code_on_a_cpu_passes_through_fbgemm(name, monkeypatch):
    """Counts what its two functions get, on the way to them."""
    bits, counts = CODECS[name].bits, [0, 0]
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 6)

    def counting(index, kernel):
        def call(*arguments):
            rows, columns = arguments[1:3] if bits == 8 else arguments[2:4]
            counts[index] += rows * (columns & 0xFFFFFFFF)
            signature(kernel.address)(*arguments)

        return signature(call)

    real = fbgemm.cpu_kernels(bits)
    spies = [counting(*each) for each in enumerate(real)]
    addresses = (ctypes.cast(spy, ctypes.c_void_p).value for spy in spies)
    spied = [each._replace(address=next(addresses)) for each in real]
    monkeypatch.setattr(fbgemm, "cpu_kernels", lambda bits: spied)
    x = torch.randn(128, 512)
    with torch.profiler.profile() as profile:
        (decoded,) = codec_cases.round_trip(CpuKernels(CODECS[name]), [x])
    assert relative_error(decoded, x) < BOUNDS[name]
    assert 1 <= counts[0] / x.numel() < 1.05
    assert 1 <= counts[1] / (x.numel() * bits / 8) < 1.05
    shown = [event.name for event in profile.events() if event.name.startswith("fbgemm::")]
    assert shown == [each.name for each in real]


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_python_does_no_more_for_more_values(name):
    def calls(rows):
        x, events = torch.randn(rows, 1024), []
        kernels = kernels_for(CODECS[name], x)
        codec_cases.round_trip(kernels, [x])
        sys.setprofile(lambda frame, event, argument: events.append(event))
        codec_cases.round_trip(kernels, [x])
        sys.setprofile(None)
        return len(events)

    buffers.release()
    assert calls(256) == calls(4096)


def test_a_step_takes_no_fresh_memory():
    x = torch.randn(40 << 10, 1024)  # Its packet is too large for malloc to keep.
    kernels, tiling = kernels_for(CODECS["int8"], x), tiling_of(CODECS["int8"], [x.shape])
    kernels.encode(tiling, [x])
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    kernels.decode_into(tiling, [x], [kernels.encode(tiling, [x])])
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 10


def test_a_buffer_is_lent_again_only_when_nothing_uses_it():
    buffers.release()
    with torch.inference_mode():
        view = buffers.take(260_000)[5:]
    first = view.untyped_storage().data_ptr()
    other = buffers.take(260_000)
    assert other.data_ptr() != first
    del view
    assert buffers.take(258_000).zero_().data_ptr() == first
    held = [buffers.take(32 << 20) for _ in range(9)]
    kept = sum(buffer.nbytes for each in buffers._kept.values() for buffer, _ in each)
    assert 0 < kept <= 128 << 20 < sum(each.nbytes for each in held)


def no_compiler(*args, **kwargs):
    raise OSError("g++ could not build it")


def off_by_one_code(kernels, tiling, span, terms, total):
    PlainKernels(kernels.codec).recode(tiling, span, terms, total)
    total[9:10] ^= 1


def wrong_on_8_ranks(kernels, tiling, span, terms, total):
    PlainKernels(kernels.codec).recode(tiling, span, terms[:7], total)


def wrong_for_32_aligned_tensors(kernels, tiling, tensors, factor=1.0, parts=1):
    aligned = len(tensors) == 32 and all(each.shape[-1] % 8 == 0 for each in tensors)
    return PlainKernels(kernels.codec).encode(tiling, tensors, factor / (1 + aligned), parts)


def launch_fails(*args):
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device\n...")


@pytest.mark.parametrize(
    ("owner", "name", "fault", "cause"),
    [
        (native, "load", no_compiler, "OSError: g++ could not build it"),
        (CpuKernels, "recode", off_by_one_code, "gave other values in a trial"),
        (CpuKernels, "recode", wrong_on_8_ranks, "gave other values in a trial"),
        (CpuKernels, "encode", wrong_for_32_aligned_tensors, "gave other values in a trial"),
        (CpuKernels, "encode", launch_fails, "this build of FBGEMM has no code for the Tesla T4"),
    ],
)
def test_kernels_that_fail_their_trial_give_way_to_the_plain_ones(
    owner, name, fault, cause, monkeypatch, caplog
):
    x = torch.randn(1000)
    tiling = tiling_of(CODECS["int8"], [x.shape])
    expected = kernels_for(CODECS["int8"], x).encode(tiling, [x])
    monkeypatch.setattr(choice, "_chosen", {})
    monkeypatch.setattr(owner, name, fault)
    with mock.patch("torch.cuda.get_device_name", return_value="Tesla T4"):
        for _ in range(2):
            assert torch.equal(kernels_for(CODECS["int8"], x).encode(tiling, [x]), expected)
    assert caplog.text.count("falls back to plain PyTorch ops") == caplog.text.count(cause) == 1


@pytest.mark.parametrize(
    ("name", "dtype", "size"),
    [*itertools.product(CODECS, codecs.DTYPES, [2, 8]), ("bf16", torch.bfloat16, 64)],
)
@pytest.mark.slow
def test_no_value_is_read_on_the_host(name, dtype, size):
    """A fake CUDA tensor has no values, so `.item()` or a branch on one would raise."""
    CODECS[name].require()
    transport = compressed_among(size, name)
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


def test_int4_on_an_all_gather_warns_once(caplog):
    x = torch.ones(512)
    compressed_among(2, "int4").all_reduce([x], "sum", 0, 0)
    compressed_among(2, "int8").all_gather([x], 0)
    assert not caplog.text
    for _ in range(2):
        compressed_among(2, "int4").all_gather([x], 0)
    assert caplog.text.count("int4 is applied to an all-gather") == 1


@cpu_only
def test_the_cpu_build_on_a_gpu_gives_the_install_command():
    with pytest.raises(ImportError, match=r"no GPU kernels(.|\n)*pip install fbgemm-gpu==1"):
        fbgemm.kernels(gpu=True)
