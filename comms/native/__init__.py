"""Builds and loads the C++ beside this file, with the compiler that torch.compile needs anyway."""

import functools
import hashlib
import importlib.util
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

_FLAGS = ["-std=c++17", "-O3", "-march=native", "-fwrapv", "-fno-trapping-math", "-shared", "-fPIC"]
_FLAGS += ["-fopenmp-simd"]  # only the pragma that vectorizes a loop; no threads
_FLAGS += ["-ffp-contract=off"]  # A fused multiply-add would give other bits on other processors.


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "g++")


@functools.cache
def load(module: str) -> ModuleType:
    """Raises OSError, with the reason, where the module cannot be had."""
    if sys.platform != "linux":
        raise OSError("it needs Linux")
    source = Path(__file__).with_name(f"{module}.cpp")
    features = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    texts = [path.read_text() for path in (source, *sorted(source.parent.glob("*.h")))]
    key = f"{texts}{_FLAGS}{sys.version}{features and features[0]}"
    name = f"{module}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "disthooks"
    if (cache / name).exists():
        return _import(module, cache / name)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=cache)
    except OSError:  # With a read-only home, build for this process alone.
        scratch = tempfile.TemporaryDirectory()
        cache = Path(scratch.name)
    with scratch:
        built = Path(scratch.name, name)
        command = [*compiler(), *_FLAGS, f"-I{sysconfig.get_path('include')}", str(source)]
        result = subprocess.run([*command, "-o", str(built)], capture_output=True, text=True)
        if result.returncode:
            raise OSError(f"{command[0]} could not build it: {result.stderr.strip()[:300]}")
        return _import(module, built.replace(cache / name))


def _import(module: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"disthooks_{module}", path)
    assert spec
    try:
        return importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise OSError(f"{path} does not load: {error}") from error
