"""Picks the kernels for a tensor, after checking them against the plain ones."""

import torch
from torch import Tensor

from comms import compat, fbgemm
from comms.codecs.cpu import CpuKernels
from comms.codecs.formats import ROW, Codec
from comms.codecs.kernels import Kernels
from comms.codecs.plain import PlainKernels
from comms.text import warn_once

_chosen: dict[tuple[Codec, torch.device, torch.dtype], Kernels] = {}


def kernels_for(codec: Codec, example: Tensor) -> Kernels:
    """Ranks may choose differently, since all kernels give the same bits."""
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
    # FBGEMM's encoder has one kernel for up to 20 rows and another for more. Ours differ by the
    # number of tensors, and by whether those are aligned.
    for lengths in ([48 * ROW], [2 * ROW + 6, 2, 5 * ROW]):
        tensors = [_awkward_values(length).to(dtype) for length in lengths]
        expected = _exercise(PlainKernels(kernels.codec), tensors)
        found = _exercise(kernels, [tensor.to(device) for tensor in tensors])
        for ours, theirs in zip(found, expected, strict=True):
            if not ours.cpu().isclose(theirs, rtol=0, atol=0, equal_nan=True).all():
                raise ArithmeticError("the quick kernels gave other values in a trial")
    return kernels


def _awkward_values(length: int) -> Tensor:
    """Rows of many sizes, with zeros in them, and in the longer tensors a NaN and an infinity."""
    index = torch.arange(length, device="cpu")
    values = (index.float() * 1.7).sin() * 10.0 ** (index // ROW % 12 * -2 + 4).float()
    values[::7], values[3 * ROW :: 19 * ROW], values[4 * ROW :: 19 * ROW] = 0, torch.nan, torch.inf
    return values


def _exercise(kernels: Kernels, tensors: list[Tensor]) -> list[Tensor]:
    shapes, dtype = [tensor.shape for tensor in tensors], tensors[0].dtype
    terms = [kernels.encode(tensors, factor, multiple=3) for factor in (1 / 3, 0.5)]
    total = kernels.recode(terms, torch.empty_like(terms[0]))
    halves = [torch.empty_like(tensor) for tensor in tensors]
    kernels.decode_into(halves, [kernels.encode(tensors, parts=2)], parts=2)
    return [*kernels.decode(terms, shapes, dtype), *kernels.decode([total], shapes, dtype), *halves]
