"""Buckets on which every implementation of a codec must give the same bits, and a wire."""

import itertools
import random

import torch

from comms.codecs import CODECS, DTYPES, ROW
from comms.transport.compressed import Compressed


class FakeWire:
    """Leaves the buffers as they are. It stands for ranks that a test does not have."""

    rank, name = 1, "fake"

    def __init__(self, size):
        self.size = size

    def all_gather_into(self, output, value, tag):
        assert output.numel() == self.size * value.numel()
        return [output]

    def all_to_all_into(self, output, value, received, sent, tag):
        assert (len(output), len(value)) == (sum(received), sum(sent))
        assert value.dtype == output.dtype == torch.uint8
        assert value.is_contiguous()
        return [output]


class WithoutDeviceGuards(torch.overrides.TorchFunctionMode):
    """A CPU build's bindings of these four want a CUDA device. The ops behind them do not."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            return torch.ops.aten.copy_(*args)
        if function is torch.split_with_sizes_copy:
            pairs = zip(kwargs["out"], args[0].split(args[1]), strict=True)
            return [torch.ops.aten.copy_(*pair) for pair in pairs]
        if function is torch.Tensor.contiguous:
            return torch.ops.aten.clone(*args, memory_format=torch.contiguous_format)
        if function is not torch.Tensor.__getitem__:
            return function(*args, **(kwargs or {}))
        tensor, index = args
        for dim, part in reversed(list(enumerate(index if isinstance(index, tuple) else [index]))):
            is_slice = isinstance(part, slice)
            tensor = (
                torch.ops.aten.slice(tensor, dim, part.start, part.stop, part.step or 1)
                if is_slice
                else tensor.select(dim, part)
            )
        return tensor


def compressed_among(size, name):
    wire = FakeWire(size)
    return Compressed(wire, lambda: wire, CODECS[name])


def awkward_rows(dtype):
    """One row for each way in which a quantizer is known to go wrong."""
    limits, chance = torch.finfo(dtype), torch.Generator().manual_seed(0)
    noise = torch.randn(ROW, generator=chance, device="cpu").clamp(-4, 4) / 4
    ties = torch.arange(ROW, device="cpu") / 2 - 64
    ties[-1] = 127  # So int8's step is one, and every other value lies halfway between two codes.
    rows = [noise * scale for scale in (1, 1e-10, 1e-34, 1e-37, limits.tiny / 64, limits.max / 4)]
    rows += [ties, *(ties + nudge * (ties < 127) for nudge in (2**-15, -(2**-15), 2**-6))]
    rows += [(ties % 14 - 7).clamp(-7, 7), noise.abs(), -noise.abs(), noise * (noise > 0.2)]
    rows += [torch.full_like(noise, each) for each in (0.0, -0.0, 3.0, limits.max, -limits.max)]
    poisons = (torch.nan, torch.inf, -torch.inf, 1000.0)
    for place, value in itertools.product((0, 1, 2, ROW - 1), poisons):  # int8 lends the first two.
        rows.append(noise.index_fill(0, torch.tensor(place, device="cpu"), value))
    return torch.cat(rows).to(dtype)


def buckets(longest):
    """Tensors, and the parts that they can be cut in."""
    chance = random.Random(0)
    for dtype in DTYPES:
        torch.manual_seed(0)
        yield [awkward_rows(dtype)], 1
        yield [torch.zeros(0, dtype=dtype, device="cpu")] * 2, 2
        # On a GPU, the many small tensors take two launches.
        last = (45, 1, 200) if dtype == torch.float32 else (2, 2, longest)
        for count, parts, most in ((1, 1, longest), (3, 3, longest), last):
            lengths = [chance.choice([0, 1, 255, 256, 257, most]) for _ in range(count - 1)]
            shapes = [(parts, length) for length in (*lengths, chance.randint(most // 2, most))]
            scales = [10.0 ** chance.randint(-4, 3) for _ in shapes]
            pairs = zip(shapes, scales, strict=True)
            yield [(torch.randn(s, device="cpu") * k).to(dtype) for s, k in pairs], parts


def everything(kernels, tensors, parts):
    """The results of each thing that kernels do."""
    shapes, dtype = [tensor.shape for tensor in tensors], tensors[0].dtype
    pair = [kernels.encode(tensors, factor, multiple=4) for factor in (1.0, -1 / 3)]
    three = torch.stack([*pair, pair[0]]).unbind()
    results = [*pair, kernels.recode(three, torch.empty_like(pair[0]))]
    results += [*kernels.decode(pair[:1], shapes, dtype), *kernels.decode(three, shapes, dtype)]
    cut = kernels.encode(tensors, parts=parts)
    for terms in ([cut], [cut, cut.clone()]):
        # At odd addresses, between values that must stay as they are.
        fenced = [tensor.new_full((tensor.numel() + 2,), 7) for tensor in tensors]
        kernels.decode_into([each[1:-1] for each in fenced], terms, parts)
        assert all(each[0] == each[-1] == 7 for each in fenced)
        results += fenced
    return [result.cpu() for result in (*results, cut)]


def assert_same_bits(kernels, reference, device="cpu", longest=2400):
    for tensors, parts in buckets(longest):
        found = everything(kernels, [tensor.to(device) for tensor in tensors], parts)
        for ours, theirs in zip(found, everything(reference, tensors, parts), strict=True):
            if ours.is_floating_point():  # An overflow may come out as NaN or as an infinity.
                ours, theirs = (each.where(each.isfinite(), torch.nan) for each in (ours, theirs))
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def assert_fit_for_fbgemm(op, *tensors):
    """What its kernels assume, and do not all check."""
    for rows in tensors:
        assert rows.is_contiguous(), op
        assert 0 < rows.numel() < 2**31, op  # They index in 32 bits.
        assert (rows.dim(), rows.shape[1] % 4, rows.data_ptr() % 4) == (2, 0, 0), op
        assert rows.dtype in (*DTYPES, torch.uint8), op
