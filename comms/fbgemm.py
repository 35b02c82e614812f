"""The one place that imports FBGEMM, which happens only when a kernel is first needed."""

import functools
import importlib
import logging
from typing import Any

import torch

# Each FBGEMM release loads only beside the torch release that it was built for.
_PAIRS = {"2.11": "1.6.0", "2.12": "1.7.0", "2.13": "1.8.0", "2.14": "1.9.0"}


def install_command(package: str | None = None) -> str:
    """The command that gives this torch its FBGEMM."""
    package = package or ("fbgemm-gpu" if torch.cuda.is_available() else "fbgemm-gpu-cpu")
    release = ".".join(torch.__version__.split(".")[:2])
    wanted = (
        f"{package}=={_PAIRS[release]}" if release in _PAIRS else f"torch==2.13.0 {package}==1.8.0"
    )
    # These packages overwrite each other's files.
    return f"pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu fbgemm-gpu-genai && pip install {wanted}"


@functools.cache
def kernels() -> Any:
    """`torch.ops.fbgemm`, with the row-wise codecs loaded."""
    return _load("fbgemm_gpu", "FloatOrHalfToFused8BitRowwiseQuantized", None)


@functools.cache
def custom_all_reduce_kernels() -> Any:
    return _load("fbgemm_gpu.experimental.gen_ai", "car_init", "fbgemm-gpu-genai")


def _load(module: str, op: str, package: str | None) -> Any:
    # Its import calls logging.basicConfig, which does nothing while the root logger has a handler.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        importlib.import_module(module)
        getattr(torch.ops.fbgemm, op)
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        raise ImportError(
            f"FBGEMM is missing or does not match torch {torch.__version__} ({error}). Run:\n"
            f"  {install_command(package)}"
        ) from error
    finally:
        logging.root.removeHandler(placeholder)
    return torch.ops.fbgemm
