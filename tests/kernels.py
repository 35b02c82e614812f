"""Builds the C++ kernels that Inductor generates against a smaller header, which is quicker.

g++ spends most of a second on the templates in Inductor's own header for each kernel, even when
that header is precompiled. A kernel that needs more than `kernel_prefix.h` is built by Inductor.
"""

import ctypes
import fcntl
import hashlib
import subprocess
import sysconfig
from pathlib import Path

import torch
from torch._inductor import async_compile, codecache, cpp_builder
from torch._inductor.runtime.cache_dir_utils import cache_dir

STOCK_INCLUDE = "#include <torch/csrc/inductor/cpp_prefix.h>"
PREFIX = Path(__file__).with_name("kernel_prefix.h").read_text()
FLAGS = ["-std=c++17", "-O0", "-ffp-contract=off", "-fopenmp", "-fPIC", "-pipe", "-w"]
FLAGS += ["-DNDEBUG", "-DSTANDALONE_TORCH_HEADER", "-DC10_USING_CUSTOM_GENERATED_MACROS"]
FLAGS += [f"-I{sysconfig.get_path('include')}", f"-I{Path(torch.__file__).parent / 'include'}"]
# Linking to the C and C++ libraries would take a quarter of the time. The process has them.
LINKING = ["-shared", "-nodefaultlibs", "-lgomp", "-lgcc"]
# Fixed on import, so that a test with a cache folder of its own builds no kernel again.
FOLDER = Path(cache_dir(), "test_kernels")


def build(text, suffix, result_suffix, *flags):
    """Compiles `text` once for all processes. Returns the result's path, or None on an error."""
    key = hashlib.sha256(f"{text}{FLAGS}{flags}{torch.__version__}".encode()).hexdigest()[:32]
    source, result = FOLDER / f"k{key}{suffix}", FOLDER / f"k{key}{result_suffix}"
    partial, refusal = source.with_suffix(".partial"), source.with_suffix(".errors")
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(source.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not result.exists() and not refusal.exists():
            source.write_text(text)
            command = [torch._inductor.config.cpp.cxx[-1], *FLAGS, source, *flags, "-o", partial]
            outcome = subprocess.run(command, capture_output=True)
            if outcome.returncode:
                refusal.write_bytes(outcome.stderr)
            else:
                partial.replace(result)
    return result if result.exists() else None


class QuickKernels(codecache.CppPythonBindingsCodeCache):
    @classmethod
    def load_async(cls, code, *args, **options):
        if header := build(PREFIX, ".h", ".h.gch"):
            flags = (*LINKING, "-Wfatal-errors", "-include", str(header.with_suffix("")))
            if library := build(code.replace(STOCK_INCLUDE, ""), ".cpp", ".so", *flags):
                return lambda: cls._load_library(str(library), library.stem)
        return super().load_async(code, *args, **options)


def install():
    ctypes.CDLL("libstdc++.so.6", ctypes.RTLD_GLOBAL)
    async_compile.CppPythonBindingsCodeCache = QuickKernels
    # Each process would hash Triton's library for its cache keys, which are new in each test.
    codecache.triton_key = lambda: "any"
    # For what Inductor builds itself, such as the wrappers of `cpp_wrapper`.
    stock_flags = cpp_builder._get_optimization_cflags

    def unoptimized(*args, **options):
        found = stock_flags(*args, **options)
        (found[0] if isinstance(found, tuple) else found).append("O0")
        return found

    cpp_builder._get_optimization_cflags = unoptimized
