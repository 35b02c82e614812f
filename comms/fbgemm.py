"""The one place that imports FBGEMM, which happens only when a kernel is first needed."""

import functools
import importlib
import logging
from typing import Any

import torch

from comms import compat

_ENCODER = "FloatOrHalfToFused8BitRowwiseQuantized"
# Each FBGEMM release loads only beside the torch release that it was built for.
_PAIRS = {"2.11": "1.6.0", "2.12": "1.7.0", "2.13": "1.8.0", "2.14": "1.9.0"}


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
