"""Buckets on which every implementation of a codec must give the same bits, and a wire."""

import itertools
import random

import torch

from comms.codecs import CODECS, DTYPES, tiling_of
from comms.codecs.formats import TILE_COLUMNS
from comms.transport.compressed import Compressed


class FakeWire:
    """Leaves the buffers as they are. It stands for ranks that a test does not have."""

    rank, name = 1, "fake"

    def __init__(self, size):
        self.size = size

    def all_gather_into(self, output, value, tag):
        assert output.numel() == self.size * value.numel()
        return [output]

    def gather_shares(self, targets, mine, counts, tag):
        assert (sum(map(len, targets)), len(mine)) == (sum(counts), counts[self.rank])
        return targets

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


def round_trip(kernels, tensors):
    shapes = [each.shape for each in tensors]
    tiling = tiling_of(kernels.codec, shapes)
    return kernels.decode(tiling, [kernels.encode(tiling, tensors)], shapes, tensors[0].dtype)


def lopsided(shape, seed):
    """Like a tied embedding's gradient: rows of very different sizes, and a few large columns.

    Those sizes are the same for all seeds, as they are from step to step.
    """
    fixed, chance = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1 + seed)
    rows = (3 * torch.randn(shape[0], 1, generator=fixed, device="cpu")).exp()
    noise = torch.randn(shape, generator=chance, device="cpu").view(shape[0], -1)
    columns = torch.randn(noise.shape[1], generator=fixed, device="cpu").exp()
    columns[5::97] *= 300
    return (noise * rows * columns * 1e-5).view(shape)


def adam_error_and_bias(lossy, exact):
    """Of one tensor at several steps. Each value's error is set against its RMS over the steps."""
    lossy, exact = (torch.stack(list(each)).double().flatten(1) for each in (lossy, exact))
    squares = exact.square().sum(0)
    error, exact, squares = (each[..., squares > 0] for each in (lossy - exact, exact, squares))
    bias = ((error * exact).sum(0) / squares).mean()
    return float((error.square().sum(0) / squares).mean().sqrt()), float(bias)


def awkward_rows(dtype):
    """One row for each way in which a quantizer is known to go wrong."""
    limits, chance = torch.finfo(dtype), torch.Generator().manual_seed(0)
    noise = torch.randn(TILE_COLUMNS, generator=chance, device="cpu").clamp(-4, 4) / 4
    rows = [noise * scale for scale in (1, 1e-10, 1e-34, 1e-37, limits.tiny / 64, limits.max / 4)]
    rows += [noise.abs(), -noise.abs(), noise * (noise > 0.2), noise * (noise > 0.6)]
    rows += [torch.full_like(noise, each) for each in (0.0, -0.0, 3.0, limits.max, -limits.max)]
    poisons = (torch.nan, torch.inf, -torch.inf, 1000.0)
    for place, value in itertools.product((0, 1, TILE_COLUMNS - 1), poisons):
        rows.append(noise.index_fill(0, torch.tensor(place, device="cpu"), value))
    return torch.stack(rows).to(dtype)


def ties(dtype, top):
    """The first row makes all scales one. In the others, values lie halfway between two codes."""
    halves = (torch.arange(TILE_COLUMNS, device="cpu") / 2) % (2 * top) - top
    halves[:16] = top  # the largest of each group
    nudged = (halves + nudge * (halves.abs() < top) for nudge in (0, 2**-15, -(2**-15), 2**-6))
    return torch.stack([torch.full_like(halves, top), *nudged]).to(dtype)


def buckets(tallest, most=45):
    """Tensors, and the parts that they can be cut in."""
    chance = random.Random(0)
    for dtype in DTYPES:
        torch.manual_seed(0)
        yield [awkward_rows(dtype), ties(dtype, 127), ties(dtype, 7)], 1
        spiky = (3 * torch.randn(70, 300, device="cpu")).exp() * torch.rand(
            70, 1, device="cpu"
        ) ** 8
        yield [(spiky * 1e-3).to(dtype)], 2  # Many of its columns' scales are capped.
        yield [torch.zeros(shape, dtype=dtype, device="cpu") for shape in ((0,), (2, 0))], 2
        small = [(0,), (1,), (257,), (3, 5), (2, 3, 3, 3), (1, 2, 24), (5, 64)]
        # On a GPU, the many small tensors take two launches.
        many = (small * most)[:most] if dtype == torch.float32 else chance.choices(small, k=4)
        for shapes, parts in (([(tallest, 520)], 1), ([(65, 259), (0, 9), (300,)], 3), (many, 2)):
            whole = [(parts * shape[0], *shape[1:]) for shape in shapes]
            scaled = [torch.randn(s, device="cpu") * 10.0 ** chance.randint(-4, 3) for s in whole]
            yield [each.to(dtype) for each in scaled], parts


def everything(kernels, tensors, parts):
    """The results of each thing that kernels do."""
    shapes, dtype = [tensor.shape for tensor in tensors], tensors[0].dtype
    tiling = tiling_of(kernels.codec, shapes)
    pair = [kernels.encode(tiling, tensors, factor) for factor in (1.0, 1 / 3)]
    three, total = torch.stack([*pair, pair[0]]), torch.empty_like(pair[0])
    for span in tiling.spans(3):
        place = slice(span.start, span.stop)
        kernels.recode(tiling, span, three[:, place].unbind(), total[place])
    results = [*pair, total]
    for terms in (pair[:1], three.unbind()):
        results += kernels.decode(tiling, terms, shapes, dtype)

    tiling = tiling_of(kernels.codec, [(shape[0] // parts, *shape[1:]) for shape in shapes])
    cut = kernels.encode(tiling, tensors, parts=parts)
    for terms in ([cut], [cut, cut.clone()]):
        # At odd addresses, between values that must stay as they are.
        fenced = [tensor.new_full((tensor.numel() + 2,), 7) for tensor in tensors]
        kernels.decode_into(tiling, [each[1:-1] for each in fenced], terms, parts)
        assert all(each[0] == each[-1] == 7 for each in fenced)
        results += fenced
    return [result.cpu() for result in (*results, cut)]


def assert_same_bits(kernels, reference, device="cpu", tallest=70, most=45):
    for tensors, parts in buckets(tallest, most):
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
