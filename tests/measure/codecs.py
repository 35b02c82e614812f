"""Each codec beside a copy and Inductor, on a GPU if any: `python -m tests.measure.codecs`."""

import functools
import random
import statistics
import time

import torch
import torch._inductor.test_operators

from comms.codecs import CODECS, kernels_for, tiling_of
from comms.codecs.formats import GROUPS, ROW_GROUPS, TILE_COLUMNS, TILE_ROWS
from tests.helpers import relative_error

# The baseline is written for Inductor. It finds the same scales in floats, since Inductor does not
# vectorize casts of bits. It keeps them apart from the codes, and computes each only once. Which of
# bytes and words it unpacks more quickly depends on the processor, so both are timed.
UNITS = (torch.uint8, torch.int32)
once = torch.ops._inductor_test.realize


def encode_in_torch(x, bits, unit):
    if bits == 16:
        return (x.bfloat16(),)
    tiles, levels = x.view(len(x) // TILE_ROWS, TILE_ROWS, -1, TILE_COLUMNS), 1 << bits - 1
    groups = once(tiles.abs().unflatten(-1, (-1, GROUPS)).amax(-2))
    top = groups.amax(-1, keepdim=True)
    used = (groups > 0).float()
    logs = (groups.maximum(top / 256).log2() * used).sum(-1, keepdim=True)
    units = once((-logs / used.sum(-1, keepdim=True)).exp2())
    relative, absolute = (
        once(each.unflatten(1, (-1, ROW_GROUPS)).amax(1))
        for each in (tiles.abs() * units, tiles.abs())
    )
    largest = relative.amax(1, keepdim=True)
    shared = relative.where(relative > 0, largest).amin(1, keepdim=True).clamp_min(1)
    harmless = absolute.amax(1, keepdim=True) * once(units.amin(1, keepdim=True))
    capped = largest.minimum(harmless.maximum(2 * shared))
    scales = once((capped.log2() * 8 + 176).ceil().clamp(0, 255))
    scaled = tiles * once((22 - scales / 8).exp2())
    peaks = (scaled.abs().amax(-1, keepdim=True) * (1 + 2**-8)).bfloat16()
    codes = (scaled * once((levels - 1) / peaks.float()) + (levels + 0.5)).to(unit)
    pieces = codes.chunk(8 * unit.itemsize // bits, -1)
    packed = functools.reduce(torch.add, (x * (1 << bits * i) for i, x in enumerate(pieces)))
    return packed, scales.to(torch.uint8), peaks


def decode_in_torch(bits, packed, scales=None, peaks=None):
    if bits == 16:
        return packed.float()
    levels, count = 1 << bits - 1, 8 * packed.itemsize // bits
    step, pieces = once(peaks.float() / (levels - 1)), []
    for index, scale in enumerate(once((scales.float() / 8 - 22).exp2()).chunk(count, -1)):
        codes = packed if count == 1 else packed >> bits * index & (1 << bits) - 1
        pieces.append((codes.float() - levels) * step * scale)
    return torch.cat(pieces, -1)


def main():
    gpu = torch.cuda.is_available()
    x = torch.randn((25 if gpu else 4) * 256, 1024, device="cuda" if gpu else "cpu")  # a bucket
    encode, decode = (torch.compile(f, dynamic=False) for f in (encode_in_torch, decode_in_torch))
    out = torch.empty_like(x)
    steps = {"copy": lambda: out.copy_(x)}
    for name, codec in CODECS.items():
        kernels, tiling = kernels_for(codec, x), tiling_of(codec, [x.shape])
        ours = kernels.encode(tiling, [x])
        restore = functools.partial(kernels.decode, tiling, [ours], [x.shape], x.dtype)
        error = relative_error(restore()[0], x)
        print(f"{name}: {ours.nbytes / x.numel():.3f} bytes a value, error {error:.2%}")
        steps[f"{name} encode"] = functools.partial(kernels.encode, tiling, [x])
        steps[f"{name} decode"] = restore
        for unit in UNITS if codec.quantizes else [torch.bfloat16]:
            theirs, label = encode(x, codec.bits, unit), f"Inductor on {unit}"
            assert relative_error(decode(codec.bits, *theirs).view(x.shape), x) < 1.1 * error
            steps[f"{name} encode, {label}"] = functools.partial(encode, x, codec.bits, unit)
            steps[f"{name} decode, {label}"] = functools.partial(decode, codec.bits, *theirs)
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
    for name, samples in sorted(rates.items()):
        line = f"{name:42}{spread(samples, 1)} GB/s of fp32"
        if theirs := [each for key, each in rates.items() if key.startswith(f"{name}, ")]:
            best = max(theirs, key=statistics.median)
            ratios = [a / b for a, b in zip(samples, best, strict=True)]
            line += f"; over Inductor's best: {spread(ratios, 2)}"
        print(line)


def spread(samples, digits):
    low, median, high = statistics.quantiles(samples, n=4)
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


if __name__ == "__main__":
    main()
