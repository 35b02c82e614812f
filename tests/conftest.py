import gc
import os
import sys
import uuid

# Read when torch is imported. With the first, Inductor does not probe the compiler for vector
# instructions, and writes scalar kernels, which build in two thirds of the time.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_ERROR_ON_CUSTOM_OP_ALIASING", "1")  # as torch has it in CI
os.environ.setdefault("TORCH_DYNAMO_RUN_GC_AFTER_COMPILE", "0")
# Few kernels need Inductor's own header, and it would be precompiled for each set of flags.
os.environ.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("DISTHOOKS_DUMP", None)

import pytest
import torch

from comms import text
from comms.job import state
from disthooks.compat.tracing import fake_world
from disthooks.testing import ranks
from tests import kernels
from tests.helpers import ROOT, what_gpu_tests_lack

ranks._PRELOAD.append("tests.warmup")
kernels.install()
torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0  # as in warmup.py
# Without bytecode files, each rank and each script would compile the modules that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
gc.set_threshold(100_000)  # Tracing makes many objects, and little garbage.


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail without CUDA, FBGEMM or Triton"
    )


def pytest_configure(config):
    if config.getoption("--require-gpu") and (lacking := what_gpu_tests_lack()):
        raise pytest.UsageError(f"--require-gpu: {lacking}")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, because many tests wait for a timeout or a late rank."""
    return len(os.sched_getaffinity(0)) + 1


def pytest_ignore_collect(collection_path, config):
    """The GPU tier fails rather than skips. So it runs only when it is asked for, as by name."""
    return (collection_path == ROOT / "tests/gpu" and not config.getoption("--require-gpu")) or None


def pytest_collection_finish():
    gc.freeze()  # Dynamo and the tests collect garbage often, and need not walk the modules.


def pytest_unconfigure():
    gc.unfreeze()  # Triton would report its objects as leaks.


@pytest.fixture(autouse=True)
def cold_start(monkeypatch):
    """Each test has the same random numbers, and graph caches of its own. Kernels are shared."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    text.warn_once.cache_clear()
    monkeypatch.setenv("TEST_CACHE_TAG", tag := uuid.uuid4().hex)
    # As the default, because `patch` does not reach other threads, such as autograd's on a GPU.
    monkeypatch.setattr(torch.compiler.config._config["cache_key_tag"], "env_value_default", tag)


@pytest.fixture
def shared_graphs(monkeypatch):
    """Forked ranks take turns in Inductor, so that all but the first find a graph in its cache.

    It is for tests that compile much, and check values. A rank that hits the cache runs no pass.
    """
    monkeypatch.setenv("TEST_SHARED_GRAPHS", "1")


@pytest.fixture
def fake_groups():
    """Rank 0 of four, in the groups "0" (all), "pair" and "lone"."""
    with fake_world(0, 4, {"pair": [0, 1], "lone": [0]}):
        yield
    state.close(None)
