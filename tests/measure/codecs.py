"""Each codec beside a copy and Inductor, on a GPU if any: `python -m tests.measure.codecs`."""

import functools
import statistics
import time

import torch

from comms.codecs import CODECS, ROW, kernels_for
from tests.helpers import relative_error


def encode_in_torch(x, name):
    if name == "bf16":
        return x.bfloat16(), None
    levels, rows = CODECS[name].levels, x.view(-1, ROW)
    step = (rows.abs().amax(1, keepdim=True) / (levels - 1)).clamp_min(1e-37)
    codes = ((rows / step).round() + levels).to(torch.uint8)
    return (codes[:, ::2] + codes[:, 1::2] * 16 if name == "int4" else codes), step


def decode_in_torch(codes, step, name):
    if name == "bf16":
        return codes.float()
    if name == "int4":
        codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
    return (codes.float() - CODECS[name].levels) * step


def main():
    gpu = torch.cuda.is_available()
    x = torch.randn((25 if gpu else 4) << 18, device="cuda" if gpu else "cpu")  # a default bucket
    encode, decode = torch.compile(encode_in_torch), torch.compile(decode_in_torch)
    out = torch.empty_like(x)
    steps = {"copy": lambda: out.copy_(x)}
    for name, codec in CODECS.items():
        kernels = kernels_for(codec, x)
        ours, theirs = kernels.encode([x]), encode(x, name)
        restore = functools.partial(kernels.decode, [ours], [x.shape], x.dtype)
        error = relative_error(restore()[0], x)
        assert relative_error(decode(*theirs, name).flatten(), x) < 1.1 * error
        print(f"{name}: {ours.nbytes / len(x):.3f} bytes a value, error {error:.2%}")
        steps[f"{name} encode"] = functools.partial(kernels.encode, [x])
        steps[f"{name} encode, Inductor"] = lambda name=name: encode(x, name)
        steps[f"{name} decode"] = restore
        steps[f"{name} decode, Inductor"] = lambda name=name, theirs=theirs: decode(*theirs, name)
    rates = {name: [] for name in steps}
    for _ in range(20):
        for name, step in steps.items():
            started = time.perf_counter()
            for _ in range(10):
                step()
            if gpu:
                torch.cuda.synchronize()
            rates[name].append(10 * x.nbytes / (time.perf_counter() - started) / 1e9)
    for name, samples in rates.items():
        low, median, high = statistics.quantiles(samples, n=4)
        print(f"{name:24}{median:7.1f} GB/s of fp32 ({low:.1f} to {high:.1f})")


if __name__ == "__main__":
    main()
