import contextlib
import fcntl
import importlib.util
import logging
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from comms import fbgemm, text
from comms.dispatch.plain.kernel import Kernel
from comms.job import state
from comms.watch.warnings import OncePerJob
from disthooks.graph.collectives import find_collectives
from disthooks.testing import ranks, run_ranks

ROOT = Path(__file__).parents[1]
c10d = torch.ops._c10d_functional
needs_fbgemm = pytest.mark.skipif(
    not importlib.util.find_spec("fbgemm_gpu"), reason="no FBGEMM pairs with this torch"
)
# For `on_ranks`: 2 hosts of 2, and hosts of 1, 2 and 3 whose ranks are mixed.
CLUSTERS = ("aabb", "cbcabc")
both_routes = pytest.mark.parametrize("passes", ["default", "default,-same_host"])
cpu_only = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="it is about Gloo on a CPU")


def what_gpu_tests_lack():
    lacking = [] if torch.cuda.is_available() else [f"torch {torch.__version__} sees no GPU"]
    for load in (lambda: fbgemm.kernels(gpu=True), lambda: importlib.import_module("triton")):
        try:
            load()
        except ImportError as error:
            lacking.append(str(error))
    return "\n".join(lacking)


def device():
    """The multi-rank tests run on what there is."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else "cpu"


def use_device_of(world):
    """For tests with a mesh. Where ranks share a GPU over Gloo, the mesh is on the CPU."""
    torch.set_default_device(None if world.device.type == "cpu" else world.device)


def all_reduce(x, op="sum", group="0"):
    return c10d.wait_tensor(c10d.all_reduce(x, op, group))


def all_gather(x, size, group="0"):
    return c10d.wait_tensor(c10d.all_gather_into_tensor(x, size, group))


def reduce_scatter(x, size, op="sum", group="0"):
    return c10d.wait_tensor(c10d.reduce_scatter_tensor(x, op, size, group))


def all_to_all(x, received, sent, group="0"):
    return c10d.wait_tensor(c10d.all_to_all_single(x, received, sent, group))


def collectives(module):
    return find_collectives(module.graph)


def cache_hits():
    return torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]


def graphs_compiled():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def as_under_run():
    """From here on, this rank checks and carries its plain collectives."""
    state.current().attachment(Kernel).route = "same_host"


def started():
    """How many collectives this rank has run through `comms`."""
    return sum(ledger.cursor for ledger in state.current().reporter.ledgers.values())


@contextlib.contextmanager
def messages_logged(level=logging.WARNING):
    """Yields a list that gains our messages. For ranks, where there is no `caplog`.

    It has all of this rank's own warnings, also those that another rank would print for the job.
    """
    messages, handler, logger = [], logging.Handler(level), logging.getLogger("disthooks")
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    before = logger.level
    logger.setLevel(level)
    try:
        with mock.patch.object(OncePerJob, "give", text.Warnings.give):
            yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def relative_error(value, exact):
    value, exact = value.double(), exact.double()
    return float((value - exact).norm() / exact.norm())


def assert_same_on_all_ranks(tensor):
    mine = tensor.detach().contiguous().view(-1).view(torch.uint8)
    first = mine.clone()
    dist.broadcast(first, 0)
    assert torch.equal(mine, first)


def _take_turns_in_inductor():
    from torch._inductor import compile_fx
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    compile_graph = compile_fx._compile_fx_inner

    def in_turn(*args, **options):
        with open(Path(cache_dir(), f"{os.environ['TEST_CACHE_TAG']}.lock"), "w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)  # A process may take this kind of lock twice.
            return compile_graph(*args, **options)

    compile_fx._compile_fx_inner = in_turn


def _prepared(function, args, hosts):
    if "TEST_SHARED_GRAPHS" in os.environ:
        _take_turns_in_inductor()
    torch.compiler.config.cache_key_tag = os.environ["TEST_CACHE_TAG"]
    torch.set_default_device(device()) if torch.cuda.is_available() else None
    if hosts:
        os.environ["DISTHOOKS_HOST"] = hosts[dist.get_rank()]
    return function(*args)


def _size_and_hosts(ranks):
    """A number of ranks on one host, or a letter for the host of each, like "aabb"."""
    return (len(ranks), ranks) if isinstance(ranks, str) else (ranks, None)


def on_ranks(function, size, *args, timeout=400):
    size, hosts = _size_and_hosts(size)
    return run_ranks(_prepared, size, function, args, hosts, timeout=timeout)


def outcomes(function, size, *args, timeout=120, grace=20):
    """What became of every rank, where some are meant to fail."""
    size, hosts = _size_and_hosts(size)
    return ranks.launch(_prepared, size, (function, args, hosts), timeout, grace)


def free_port():
    """Below the range that Linux hands out, so no other socket gets it before the job listens."""
    while True:
        address = ("127.0.0.1", 20_000 + secrets.randbelow(12_000))
        with contextlib.suppress(OSError), socket.create_server(address):
            return address[1]


def environment(**extra):
    tag = {"TORCH_COMPILE_CACHE_KEY_TAG": os.environ["TEST_CACHE_TAG"], "GLOO_SOCKET_IFNAME": "lo"}
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests/site")])
    return {**os.environ, **tag, "PYTHONPATH": path, **{k: str(v) for k, v in extra.items()}}


def python(*args, cwd=None, status=0, **env):
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(
        command, cwd=cwd, env=environment(**env), capture_output=True, text=True, timeout=600
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def _torchrun_main(arguments, cwd, env, outputs):
    import torch.distributed.run

    for number, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    torch.distributed.run.main(arguments)


def torchrun(size, *args, cwd=None, status=0, **env):
    """The launcher is a fork, which has torch imported. Its ranks are new interpreters."""
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    arguments = [str(each) for each in ("--nproc-per-node", size, *address, *args)]
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        job = (arguments, cwd or os.getcwd(), environment(**env), [stdout.name, stderr.name])
        launcher = ranks._context().Process(target=_torchrun_main, args=job)
        launcher.start()
        try:
            launcher.join(600)
        finally:
            launcher.terminate()  # It then ends its ranks.
            launcher.join()
        output, errors = stdout.read(), stderr.read()
    assert launcher.exitcode == status, output + errors
    return subprocess.CompletedProcess(arguments, status, output, errors)
