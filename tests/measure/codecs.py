"""Each codec beside a copy and Inductor, on a GPU if any: `python -m tests.measure.codecs`."""

import functools
import random
import statistics
import time

import torch

from comms.codecs import CODECS, kernels_for, plain, tiling_of
from comms.codecs.formats import TILE_COLUMNS, TILE_ROWS
from tests.helpers import relative_error


def encode_in_torch(x, name):
    """The reference's arithmetic. Inductor is spared packing its three results into one."""
    if name == "bf16":
        return (x.bfloat16(),)
    tiles = x.view(len(x) // TILE_ROWS, TILE_ROWS, -1, TILE_COLUMNS).transpose(1, 2)
    codes, scales, peaks = plain.quantize(tiles, 1.0, CODECS[name].levels)
    if name == "int4":  # Halves of a row, which Inductor vectorizes better than neighbours.
        low, high = codes.chunk(2, -1)
        codes = low + high * 16
    return codes, scales, peaks


def decode_in_torch(name, codes, *scales):
    if name == "bf16":
        return codes.float()
    if name == "int4":
        codes = torch.cat([codes & 15, codes >> 4], -1)
    return plain.dequantize(codes, *scales, CODECS[name].levels).transpose(1, 2)


def main():
    gpu = torch.cuda.is_available()
    x = torch.randn((25 if gpu else 4) * 256, 1024, device="cuda" if gpu else "cpu")  # a bucket
    encode, decode = (torch.compile(f, dynamic=False) for f in (encode_in_torch, decode_in_torch))
    out = torch.empty_like(x)
    steps = {"copy": lambda: out.copy_(x)}
    for name, codec in CODECS.items():
        kernels, tiling = kernels_for(codec, x), tiling_of(codec, [x.shape])
        ours, theirs = kernels.encode(tiling, [x]), encode(x, name)
        restore = functools.partial(kernels.decode, tiling, [ours], [x.shape], x.dtype)
        error = relative_error(restore()[0], x)
        assert relative_error(decode(name, *theirs).reshape(x.shape), x) < 1.01 * error
        print(f"{name}: {ours.nbytes / x.numel():.3f} bytes a value, error {error:.2%}")
        steps[f"{name} encode"] = functools.partial(kernels.encode, tiling, [x])
        steps[f"{name} encode, Inductor"] = functools.partial(encode, x, name)
        steps[f"{name} decode"] = restore
        steps[f"{name} decode, Inductor"] = functools.partial(decode, name, *theirs)
    rates = {name: [] for name in steps}
    for number in range(40):
        for name in random.Random(number).sample(list(steps), len(steps)):
            steps[name]()
            synchronize = torch.get_device_module(x.device).synchronize
            synchronize()
            started = time.perf_counter()
            for _ in range(10):
                steps[name]()
            synchronize()
            rates[name].append(10 * x.nbytes / (time.perf_counter() - started) / 1e9)
    for name, samples in rates.items():
        line = f"{name:24}{spread(samples, 1)} GB/s of fp32"
        if theirs := rates.get(f"{name}, Inductor"):
            ratios = [a / b for a, b in zip(samples, theirs, strict=True)]
            line += f"; over Inductor's: {spread(ratios, 2)}"
        print(line)


def spread(samples, digits):
    low, median, high = statistics.quantiles(samples, n=4)
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


if __name__ == "__main__":
    main()
