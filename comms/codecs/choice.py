"""Picks the kernels for a tensor, after checking them against the plain ones."""

import math

import torch
from torch import Tensor

from comms import compat, fbgemm
from comms.codecs.cpu import CpuKernels
from comms.codecs.formats import Codec
from comms.codecs.kernels import Kernels
from comms.codecs.plain import PlainKernels
from comms.codecs.tiling import tiling_of
from comms.text import warn_once

_chosen: dict[tuple[Codec, torch.device, torch.dtype], Kernels] = {}
# The shapes of each trial's tensors, and the terms that it adds up. A GPU's kernels differ by the
# number of tensors, by whether those are aligned, and by the number of terms. FBGEMM's encoder has
# one kernel for up to 20 of its rows, and another for more.
_TRIALS: list[tuple[list[tuple[int, ...]], int]] = [
    ([(130, 264)], 2),
    ([(2, 19), (6,)], 3),
    ([(2 + 2 * (n % 3), 16 + 8 * n) for n in range(32)], 8),
    ([(4, 301), (2,), (2, 3, 3, 3)], 2),
]


def kernels_for(codec: Codec, example: Tensor) -> Kernels:
    """The quickest kernels that work for such a tensor. All kernels give the same bits."""
    if type(example) not in (Tensor, torch.nn.Parameter):  # It may have no memory of its own.
        return PlainKernels(codec)
    key = (codec, example.device, example.dtype)
    if key not in _chosen:
        if compat.is_recording(example.device.type):
            warn_once(
                f"a CUDA graph is recorded with the slow form of {codec.name}, as the quick one "
                "cannot be checked during a recording. Run the step once before you record it"
            )
            return PlainKernels(codec)
        _chosen[key] = _choose(*key)
    return _chosen[key]


def _choose(codec: Codec, device: torch.device, dtype: torch.dtype) -> Kernels:
    if codec.quantizes:
        fbgemm.kernels(gpu=device.type == "cuda")
    try:
        return _checked(_quick_kernels(codec, device), device, dtype)
    except torch.OutOfMemoryError:  # A later try may pass.
        raise
    except Exception as error:  # Compilers and drivers raise all kinds.
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]
        if "no kernel image" in cause:
            cause = f"this build of FBGEMM has no code for the {torch.cuda.get_device_name(device)}"
        warn_once(
            f"on {device.type}, {codec.name} falls back to plain PyTorch ops, which give the same "
            f"values more slowly: {cause}"
        )
        return PlainKernels(codec)


def _quick_kernels(codec: Codec, device: torch.device) -> Kernels:
    if device.type == "cpu":
        return CpuKernels(codec)
    from comms.codecs.gpu import GpuKernels  # Only this needs Triton.

    return GpuKernels(codec)


def _checked(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> Kernels:
    for shapes, terms in _TRIALS:
        tensors = [_awkward_values(shape).to(dtype) for shape in shapes]
        expected = _exercise(PlainKernels(kernels.codec), tensors, terms)
        found = _exercise(kernels, [tensor.to(device) for tensor in tensors], terms)
        if not found.cpu().isclose(expected, rtol=0, atol=0, equal_nan=True).all():
            raise ArithmeticError("the quick kernels gave other values in a trial")
    return kernels


def _awkward_values(shape: tuple[int, ...]) -> Tensor:
    """Rows and columns of many sizes, with zeros, and in larger tensors a NaN and an infinity."""
    index = torch.arange(math.prod(shape), device="cpu")
    exponents = 2 - index // shape[-1] % 12 * 2 + index % shape[-1] % 3
    values = (index.float() * 1.7).sin() * 10.0 ** exponents.float()
    values[5::211] *= 1000
    values[::7], values[700::5000], values[1100::5000] = 0, torch.nan, torch.inf
    return values.view(shape)


def _exercise(kernels: Kernels, tensors: list[Tensor], count: int) -> Tensor:
    """The steps of an all-reduce, a reduce-scatter and a gather, with all results in one row."""
    shapes, dtype = [tensor.shape for tensor in tensors], tensors[0].dtype
    tiling = tiling_of(kernels.codec, shapes)
    pair = [kernels.encode(tiling, tensors, factor) for factor in (1 / 3, 0.125)]
    terms = torch.stack([pair[index % 2] for index in range(count)])
    total = torch.empty_like(pair[0])
    for span in tiling.spans(2):
        place = slice(span.start, span.stop)
        kernels.recode(tiling, span, terms[:, place].unbind(), total[place])
    results = kernels.decode(tiling, terms.unbind(), shapes, dtype)
    results += kernels.decode(tiling, [total], shapes, dtype)

    halves = tiling_of(kernels.codec, [(shape[0] // 2, *shape[1:]) for shape in shapes])
    outputs = [torch.empty_like(tensor) for tensor in tensors]
    kernels.decode_into(halves, outputs, [packet := kernels.encode(halves, tensors, parts=2)], 2)
    kernels.add_to(halves, sums := [tensor.clone() for tensor in tensors], [packet], 2)
    return torch.cat([each.view(-1) for each in (*results, *outputs, *sums)])
