import os
import time

import pytest
import torch
import torch.distributed as dist

import comms
from disthooks.testing import ranks, run_ranks
from tests.helpers import cpu_only, python


def add_ranks(offset):
    dist.all_reduce(total := torch.tensor(dist.get_rank()))
    print("hello from", dist.get_rank(), flush=True)
    return total + offset + dist.get_rank()


def test_results_come_back_by_rank(capfd):
    assert run_ranks(add_ranks, 3, 10) == [13, 14, 15]
    assert "hello from" in capfd.readouterr().out


def start_with_a_slow_connection(call, env, file, outputs):
    connect = dist.init_process_group

    def slowly(*args, **options):
        connect(*args, **options)
        time.sleep(dist.get_rank())
        os.environ["CONNECTED_AT"] = str(time.monotonic())

    dist.init_process_group = slowly
    ranks._rank_main(call, env, file, outputs)


def connected_and_began(again):
    if again:
        dist.destroy_process_group()
        comms.init_comms()
    return float(os.environ["CONNECTED_AT"]), time.monotonic()


@pytest.mark.parametrize("with_init_comms", [False, pytest.param(True, marks=cpu_only)])
def test_no_rank_can_leave_while_another_is_still_connecting(with_init_comms, monkeypatch):
    monkeypatch.setattr(ranks, "_rank_main", start_with_a_slow_connection)
    connected, began = zip(*run_ranks(connected_and_began, 2, with_init_comms), strict=True)
    assert max(connected) < min(began)


def stumble():
    if dist.get_rank() == 1:
        raise KeyError("lost")
    dist.barrier()


def test_the_first_failure_is_raised_with_its_traceback():
    with pytest.raises(KeyError, match=r"(?s)lost.*On rank 1.*in stumble"):
        run_ranks(stumble, 2)


def hang_here():
    time.sleep(600)


def test_a_hang_shows_every_stack():
    with pytest.raises(TimeoutError, match=r"(?s)rank 0.*in hang_here.*rank 1.*in hang_here"):
        run_ranks(hang_here, 2, timeout=5)


def test_a_crash_is_named():
    with pytest.raises(RuntimeError, match="rank 0 was killed by SIGABRT"):
        run_ranks(os.abort, 1)


def test_a_lambda_is_refused():
    with pytest.raises(TypeError, match="module-level function"):
        run_ranks(lambda: 1, 2)


# It needs a process of its own, whose fork server has not started yet.
START_CUDA = """
import multiprocessing, os, sys, torch
from disthooks.testing import run_ranks

def start_cuda():
    try:
        torch.cuda.init()
    except RuntimeError as error:
        assert "forked subprocess" not in str(error), error
    return type(multiprocessing.current_process()).__name__, dict(os.environ)

if __name__ == "__main__":
    if "--one-gpu" in sys.argv:
        torch.cuda.device_count = lambda: 1
    before = dict(os.environ)
    ((kind, in_rank),) = run_ranks(start_cuda, 1)
    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    assert os.environ.get(name) == in_rank.get(name) == before.get(name)
    print(kind)
"""
cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="it needs a CUDA build of torch")


@cuda_build
def test_ranks_are_forks_that_can_start_cuda(tmp_path):
    (script := tmp_path / "script.py").write_text(START_CUDA)
    # With no device visible, PyTorch's count by NVML needs no driver.
    assert python(script, CUDA_VISIBLE_DEVICES="").stdout == "ForkServerProcess\n"


@cuda_build
def test_ranks_are_not_forks_where_the_server_has_asked_the_driver(tmp_path):
    """PyTorch asks the driver about a MIG device, since NVML cannot count those."""
    (tmp_path / "asks.py").write_text("import torch\ntorch.cuda.is_available()\n")
    preload = "from disthooks.testing import ranks\nranks._PRELOAD.append('asks')\n"
    (script := tmp_path / "script.py").write_text(preload + START_CUDA)
    result = python(script, "--one-gpu", cwd=tmp_path, CUDA_VISIBLE_DEVICES="MIG-0")
    assert result.stdout == "SpawnProcess\n"
