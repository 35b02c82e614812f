"""The one place that imports FBGEMM, which happens only when a kernel is first needed."""

import ctypes
import functools
import importlib
import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch

from comms import compat

_ENCODER = "FloatOrHalfToFused8BitRowwiseQuantized"
# Each FBGEMM release loads only beside the torch release that it was built for.
_PAIRS = {"2.11": "1.6.0", "2.12": "1.7.0", "2.13": "1.8.0", "2.14": "1.9.0"}

# By bits: the encoder and the decoder in QuantUtils.h. Their parameters are part of their symbols,
# so a function is only found if it takes what `native/fbgemm_kernels.h` passes.
_CPU_FUNCTIONS = {
    8: (
        ("FloatOrHalfToFused8BitRowwiseQuantizedSBFloat", "PKT_miPhS3_"),
        ("Fused8BitRowwiseQuantizedSBFloatToFloatOrHalf", "PKhmiPT_bb"),
    ),
    4: (
        ("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf", "iPKT_miPhS3_"),
        ("FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf", "iPKhmiPT_b"),
    ),
}


def install_command(*packages: str) -> str:
    """The command that gives this torch its FBGEMM."""
    packages = packages or ("fbgemm-gpu" if torch.cuda.is_available() else "fbgemm-gpu-cpu",)
    version = _PAIRS.get(".".join(torch.__version__.split(".")[:2]))
    wanted = [f"{package}=={version or _PAIRS['2.13']}" for package in packages]
    # These packages share files, so removing one breaks the others.
    remove = "pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu fbgemm-gpu-genai"
    return f"{remove} && pip install {'' if version else 'torch==2.13.0 '}{' '.join(wanted)}"


@functools.cache
def kernels(gpu: bool = False) -> Any:
    """`torch.ops.fbgemm`, with the row-wise codecs loaded."""
    loaded = _load("fbgemm_gpu", _ENCODER)
    if gpu and not compat.has_cuda_kernel(f"fbgemm::{_ENCODER}"):
        raise ImportError(
            f"this build of FBGEMM has no GPU kernels. Run:\n  {install_command('fbgemm-gpu')}"
        )
    return loaded


class CpuKernel(NamedTuple):
    """A function of FBGEMM's C++ library."""

    name: str
    address: int


def cpu_kernels(bits: int) -> tuple[CpuKernel, CpuKernel]:
    """The row-wise encoder and decoder for floats. Raises OSError if this release lacks one."""
    kernels()
    package = Path(str(importlib.import_module("fbgemm_gpu").__file__)).parent
    library = ctypes.CDLL(str(package / "fbgemm.so"))

    def find(name: str, parameters: str) -> CpuKernel:
        # Some releases have a second template argument, which says that the output is not bf16.
        for template in ("f", "fLb0E"):
            symbol = f"_ZN6fbgemm{len(name)}{name}I{template}EEv{parameters}"
            if function := getattr(library, symbol, None):
                return CpuKernel(
                    f"fbgemm::{name}", ctypes.cast(function, ctypes.c_void_p).value or 0
                )
        raise OSError(f"this release of FBGEMM has no {name} with the parameters that we pass")

    encoder, decoder = _CPU_FUNCTIONS[bits]
    return find(*encoder), find(*decoder)


@functools.cache
def custom_all_reduce_kernels() -> Any:
    # The genai package has no row-wise codecs, so it goes beside the other.
    return _load("fbgemm_gpu.experimental.gen_ai", "car_init", "fbgemm-gpu", "fbgemm-gpu-genai")


def _load(module: str, op: str, *packages: str) -> Any:
    # Its import calls logging.basicConfig, which does nothing while the root logger has a handler.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        importlib.import_module(module)
        getattr(torch.ops.fbgemm, op)
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        raise ImportError(
            f"FBGEMM is missing or does not match torch {torch.__version__} ({error}). Run:\n"
            f"  {install_command(*packages)}"
        ) from error
    finally:
        logging.root.removeHandler(placeholder)
    return torch.ops.fbgemm
