import itertools
import resource
import sys
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from comms import codecs, fbgemm, native
from comms.codecs import CODECS, buffers, choice, kernels_for
from comms.codecs.cpu import CpuKernels
from comms.codecs.plain import PlainKernels
from tests.codec_cases import WithoutDeviceGuards, assert_same_bits, compressed_among
from tests.helpers import cpu_only, device, needs_fbgemm, relative_error

pytestmark = needs_fbgemm
BOUNDS = {"int8": 0.0075, "int4": 0.135, "bf16": 0.002}


def round_trip(name, x):
    kernels = kernels_for(CODECS[name], x := x.to(device()))
    assert not isinstance(kernels, PlainKernels)
    return kernels.decode([kernels.encode([x])], [x.shape], torch.float32)[0].cpu()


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


@pytest.mark.parametrize("name", CODECS)
def test_the_cpu_kernels_give_the_bits_of_the_plain_ones(name, monkeypatch):
    CODECS[name].require()
    monkeypatch.setattr(codecs.plain, "_BLOCK_ROWS", 100)
    # Long enough for many blocks, and for results that bypass the cache.
    assert_same_bits(CpuKernels(CODECS[name]), PlainKernels(CODECS[name]), longest=600_000)


def test_the_rows_are_fbgemms():
    x, ops = torch.randn(80, 256, generator=torch.Generator().manual_seed(0)), fbgemm.kernels()
    rows = {name: kernels_for(CODECS[name], x).encode([x]) for name in ("int8", "int4")}
    assert relative_error(ops.Fused8BitRowwiseQuantizedToFloat(rows["int8"]), x) < BOUNDS["int8"]
    steps = ops.FusedNBitRowwiseQuantizedSBHalfToFloat(rows["int4"], 4)[:, :256]
    assert relative_error(steps * rows["int4"].view(torch.float32)[:, -2:-1], x) < BOUNDS["int4"]


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_fbgemm_works_on_blocks_and_python_on_the_whole(name):
    def calls(numel):
        x, events = torch.randn(numel), []
        kernels = kernels_for(CODECS[name], x)
        kernels.encode([x])
        with torch.profiler.profile() as profile:
            sys.setprofile(lambda frame, event, argument: events.append(event))
            kernels.decode_into([x], [kernels.encode([x])])
            sys.setprofile(None)
        return len(events), sum(event.name.startswith("fbgemm::") for event in profile.events())

    buffers.release()
    (python, ops), (more_python, more_ops) = calls(1 << 18), calls(1 << 22)
    assert (more_python, more_ops) == (python, 16 * ops)
    assert ops > 2


def test_a_step_takes_no_fresh_memory():
    x = torch.randn(40 << 20)  # Its rows are too large for malloc to keep.
    kernels = kernels_for(CODECS["int8"], x)
    kernels.encode([x])
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    kernels.decode_into([x], [kernels.encode([x])])
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 10


def test_a_buffer_is_lent_again_only_when_nothing_uses_it():
    buffers.release()
    with torch.inference_mode():
        view = buffers.take(1000, 264)[5:]
    first = view.untyped_storage().data_ptr()
    other = buffers.take(1000, 264)
    assert other.data_ptr() != first
    del view
    assert buffers.take(990, 264).zero_().data_ptr() == first
    held = [buffers.take(1 << 16, 512) for _ in range(9)]
    kept = sum(buffer.nbytes for each in buffers._kept.values() for buffer, _ in each)
    assert 0 < kept <= 128 << 20 < sum(each.nbytes for each in held)


def no_compiler(*args, **kwargs):
    raise OSError("g++ could not build it")


def off_by_one_code(kernels, terms, spare):
    rows = PlainKernels(kernels.codec).recode(terms, spare)
    rows[0, 9] ^= 1
    return rows


def launch_fails(*args):
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device\n...")


@pytest.mark.parametrize(
    ("owner", "name", "fault", "cause"),
    [
        (native, "load", no_compiler, "OSError: g++ could not build it"),
        (CpuKernels, "recode", off_by_one_code, "gave other values in a trial"),
        (CpuKernels, "_encode", launch_fails, "this build of FBGEMM has no code for the Tesla T4"),
    ],
)
def test_kernels_that_fail_their_trial_give_way_to_the_plain_ones(
    owner, name, fault, cause, monkeypatch, caplog
):
    x = torch.randn(1000)
    expected = kernels_for(CODECS["int8"], x).encode([x])
    monkeypatch.setattr(choice, "_chosen", {})
    monkeypatch.setattr(owner, name, fault)
    with mock.patch("torch.cuda.get_device_name", return_value="Tesla T4"):
        for _ in range(2):
            assert torch.equal(kernels_for(CODECS["int8"], x).encode([x]), expected)
    assert caplog.text.count("falls back to plain PyTorch ops") == caplog.text.count(cause) == 1


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize(
    ("dtype", "size"), [*itertools.product(codecs.DTYPES, [2, 8]), (torch.bfloat16, 64)]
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
