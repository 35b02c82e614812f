"""The GPU's kernels, without a GPU. Triton picks its mode on import, so each needs a process."""

import dataclasses
import json
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from comms import fbgemm
from comms.codecs import CODECS, choice, tiling_of
from comms.codecs.cpu import CpuKernels
from tests.codec_cases import (
    assert_fit_for_fbgemm,
    assert_same_bits,
    buckets,
    compressed_among,
    round_trip,
)
from tests.helpers import ROOT, needs_fbgemm, python

pytestmark = [needs_fbgemm, pytest.mark.slow]


def in_a_process(function, *args, interpret=True):
    call = f"import json, {__name__} as m; print(json.dumps(m.{function.__name__}(*{args!r})))"
    return json.loads(python("-c", call, TRITON_INTERPRET=int(interpret)).stdout.splitlines()[-1])


def gpu_module():
    from triton.runtime import interpreter

    from comms.codecs import gpu, triton_kernels

    # Outside its debug mode, the interpreter computes checks for overflow and then drops them.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    for name, helper in list(vars(triton_kernels).items()):
        # The interpreter would spend most of its time setting itself up again for each helper.
        if name.startswith("_") and hasattr(helper, "rewrite"):
            setattr(triton_kernels, name, helper.rewrite())
    fbgemm.kernels()
    return gpu


class AsOnCuda(TorchDispatchMode):
    """Counts PyTorch's and FBGEMM's launches, and the bytes that they read and write."""

    launches = traffic = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        if op.namespace == "fbgemm":
            assert_fit_for_fbgemm(op, *tensors)
        if not op.is_view and not re.search("empty|set_", str(op)):
            twice = "ToFused" in str(op)  # An encoder reads each row for its range, and again.
            self.launches += 1 + twice
            self.traffic += sum(each.nbytes for each in tensors) + twice * tensors[0].nbytes
        return result


def interpreted(name):
    gpu = gpu_module()
    gpu._MAX_RUNS = 100  # Some buckets then go in blocks.
    kernels, real = gpu.GpuKernels(CODECS[name]), gpu._fbgemm
    with mock.patch.object(gpu, "_fbgemm", lambda *args: with_mode(AsOnCuda(), real, *args)):
        # With smaller tables, fewer tensors take two launches. The trial fills a real table.
        gpu._launches.cache_clear()
        with mock.patch.object(gpu, "_TABLE_SIZES", (2, 5)):
            assert_same_bits(kernels, CpuKernels(CODECS[name]), most=8)
        gpu._launches.cache_clear()
        return choice._checked(kernels, torch.device("cpu"), torch.bfloat16) is kernels


def with_mode(mode, function, *args):
    with mode:
        return function(*args)


def interpreted_all():
    return {name: interpreted(name) for name in CODECS}


def test_in_the_interpreter_they_give_the_bits_of_the_cpu():
    assert in_a_process(interpreted_all) == dict.fromkeys(CODECS, True)


def cost_of_all_reduce(numel, count, dtype, run_kernels):
    """Launches and bytes through memory, for int8 on 8 ranks. NCCL's own are not counted."""
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    gpu, mode = gpu_module(), AsOnCuda()
    launch, load, store = gpu.launch, Builder.create_masked_load, Builder.create_masked_store

    def counted_launch(*args, **named):
        mode.launches += 1
        with torch.utils._python_dispatch._disable_current_modes():
            return run_kernels and launch(*args, **named)

    def count_bytes(pointers, mask):
        width = pointers.get_element_ty().primitive_bitwidth // 8
        mode.traffic += width * int(mask.data.astype(bool).sum())

    def counted_load(builder, pointers, mask, *rest):
        count_bytes(pointers, mask)
        return load(builder, pointers, mask, *rest)

    def counted_store(builder, pointers, value, mask, *rest):
        count_bytes(pointers, mask)
        return store(builder, pointers, value, mask, *rest)

    inputs = [each.clone() for each in torch.randn(numel // 256, 256).to(dtype).chunk(count)]
    choice._chosen[CODECS["int8"], inputs[0].device, dtype] = gpu.GpuKernels(CODECS["int8"])
    with (
        mock.patch.object(gpu, "launch", counted_launch),
        mock.patch.multiple(
            Builder, create_masked_load=counted_load, create_masked_store=counted_store
        ),
        mode,
    ):
        compressed_among(8, "int8").all_reduce(inputs, "avg", 0, 0)
    return mode.launches, mode.traffic / (4 * numel)


def costs():
    """The interpreter is too slow for 25 MiB, so it counts bytes on 1 MiB."""
    cases = [(count, dtype) for dtype in (torch.float32, torch.bfloat16) for count in (1, 16)]
    launches = [cost_of_all_reduce(25 << 18, *case, False)[0] for case in cases]
    return launches, [cost_of_all_reduce(1 << 18, *case, True)[1] for case in cases]


def test_launches_and_traffic_of_an_all_reduce():
    launches, traffic = in_a_process(costs)
    print(f"launches {launches}, traffic over the fp32 bucket {traffic}")  # for the manual
    assert launches == [11] * 4
    assert traffic == pytest.approx([7.1, 7.1, 6.1, 6.1], abs=0.05)


def largest_blocks():
    """Meta tensors have the sizes of a 256,000 x 8,192 gradient, and no memory."""
    gpu, blocks = gpu_module(), []
    gpu.launch = lambda *args, **named: None
    x, kernels = torch.empty(256_000, 8192, device="meta"), fbgemm.kernels()

    class Ops:
        def __getattr__(self, name):
            def on_meta(rows, *options):
                one = getattr(kernels, name)(
                    torch.zeros(1, rows.shape[1], dtype=rows.dtype), *options
                )
                blocks.append(len(rows) * max(rows.shape[1], one.shape[1]))
                return rows.new_empty(len(rows), one.shape[1], dtype=one.dtype)

            return mock.Mock(default=on_meta)

    fbgemm.kernels = Ops
    for name in ("int8", "int4"):
        codec = gpu.GpuKernels(CODECS[name])
        assert round_trip(codec, [x])[0].shape == x.shape
    return blocks


def test_fbgemm_gets_no_block_that_it_cannot_index():
    blocks = in_a_process(largest_blocks)
    assert len(blocks) == 10
    assert max(blocks) < 2**31


def spilled_bytes(cubin):
    import triton

    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def compiled_for(architecture):
    """Compiles all that the codecs launch, through Triton's own handling of the arguments."""
    import triton
    from triton.backends.compiler import GPUTarget

    gpu, compiled = gpu_module(), {}
    target = GPUTarget("cuda", architecture, 32)
    driver = {"get_current_target": target, "get_current_device": 0, "get_current_stream": 0}
    triton.runtime.driver.set_active(
        mock.Mock(**{f"{k}.return_value": v for k, v in driver.items()})
    )

    def compile_only(kernel, grid, *args, **named):
        binary = kernel.warmup(*args, **named, grid=grid, **gpu.triton_kernels.LAUNCH_OPTIONS)
        assert binary.asm["cubin"]
        assert f"sm_{architecture}" in binary.asm["ptx"]
        # Any of these would give other bits than the interpreter does.
        assert not re.search(r"\bfma\.|\.ftz|\.approx|div\.full", binary.asm["ptx"])
        assert spilled_bytes(binary.asm["cubin"]) < 512  # for each thread
        options = str([(name, value) for name, value in named.items() if name.isupper()])
        compiled.setdefault(f"{binary.name} {options}", set()).add(binary.hash)

    gpu.launch = compile_only
    for name, dtype in (("int8", torch.float32), ("int4", torch.float16), ("bf16", torch.bfloat16)):
        kernels = gpu.GpuKernels(CODECS[name])
        for tensors, parts in buckets(128):
            tensors = [tensor.to(dtype) for tensor in tensors]
            tiling = tiling_of(CODECS[name], [(len(x) // parts, *x.shape[1:]) for x in tensors])
            packet = kernels.encode(tiling, tensors, parts=parts)
            for terms in ([packet], [packet, packet.clone()]):
                kernels.decode_into(tiling, tensors, terms, parts)
            kernels.recode(tiling, tiling.whole, terms, packet[: tiling.nbytes])
    return {name: len(hashes) for name, hashes in compiled.items()}


@pytest.mark.parametrize("architecture", [80, 90])
def test_they_compile_and_new_sizes_compile_nothing(architecture):
    binaries = in_a_process(compiled_for, architecture, interpret=False)
    kernels = {"stage_tensors", "stage_sum", "add_headers", "scatter_sum", "scatter_steps"}
    assert {name.split()[0] for name in binaries} == kernels
    assert set(binaries.values()) == {1}


def test_the_gpu_tier_fails_where_something_is_missing(tmp_path):
    for module in ("fbgemm_gpu", "triton"):
        (tmp_path / f"{module}.py").write_text(f"raise ImportError('there is no {module}')")
    command = f"import sys, pytest; sys.path.insert(0, {str(tmp_path)!r}); sys.exit(pytest.main())"
    output = python(
        "-c", command, ROOT / "tests/gpu", "-q", status=1, CUDA_VISIBLE_DEVICES=""
    ).stdout
    for cause in ("sees no GPU", "there is no fbgemm_gpu", "there is no triton"):
        assert cause in output
    assert not re.search("passed|skipped", output)
