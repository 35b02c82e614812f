"""Holds our calls to the NCCL bindings of the installed torch. A CUDA build has them without a GPU.

Without a GPU, ProcessGroupNCCL cannot be made, and ProcessGroupNCCL2 cannot be destroyed. So the
checks that make one run in a process of their own, which sees no GPU and skips all destructors.
"""

import functools
import os
import sys
import threading
import time
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from comms import compat
from comms.job import devices
from comms.transport.backend import Backend
from tests.helpers import python

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="it needs a CUDA build")
native = torch._C._distributed_c10d
CLASSES = sorted(
    {kind.__name__ for name, kind in vars(native).items() if name.startswith("ProcessGroupNCCL")}
)
CAN_BE_MADE = bool(CLASSES) and hasattr(native.ProcessGroupNCCL.Options, "lazy_init")
CONNECTS_AT_ONCE = torch.__version__ >= "2.15"  # as ProcessGroupNCCL2 is made
GPU = torch.device("cuda", 3)
kept = []


def in_a_process(function, *args):
    python("-m", __name__, function.__name__, *args, CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("name", CLASSES)
def test_the_collectives_take_our_arguments(name):
    """NCCL's classes inherit these bindings, so a Gloo backend can be the `self` of the call."""
    gloo = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)

    class ThroughNccl:
        def __getattr__(self, method):
            return functools.partial(getattr(getattr(native, name), method), gloo)

    nccl, x = ThroughNccl(), torch.arange(4.0)
    backend, outputs = Backend(nccl, gloo=False, nccl=True), torch.zeros(3, 4)
    (reduced := backend.all_reduce([x], "avg", 0, 0)).work.wait()
    backend.all_gather_into(outputs[0], x, 0).work.wait()
    backend.all_to_all_into(outputs[1], x, [4], [4], 0).work.wait()
    compat.reduce_scatter_into(nccl, outputs[2], x, dist.ReduceOp.SUM).wait()
    assert all(torch.equal(each, x) for each in (*outputs, *reduced.finish()))
    nccl.abort(), nccl.shutdown()


@pytest.mark.parametrize("name", CLASSES)
def test_an_abort_releases_the_gil(name):
    """Otherwise aborts on several threads would run one after another, and have no deadline."""
    gloo, go, ran = dist.ProcessGroupGloo(dist.HashStore(), 0, 1), threading.Event(), []
    threading.Thread(target=lambda: ran.append(go.wait())).start()
    interval, deadline = sys.getswitchinterval(), time.monotonic() + 10
    sys.setswitchinterval(1000)  # The other thread runs only if this one releases the GIL.
    try:
        go.set()
        while not ran and time.monotonic() < deadline:
            getattr(native, name).abort(gloo)
        assert ran
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_is_known_and_tells_its_options_and_whether_it_has_connected(name):
    kind = getattr(native, name)
    assert issubclass(kind, compat._NCCL) and isinstance(kind.options, property)
    if name == "ProcessGroupNCCL":
        assert callable(kind._is_initialized)
    elif CONNECTS_AT_ONCE:
        assert isinstance(kind.comm_ptr, property)
    assert compat.nccl_may_guess_its_gpu() == CONNECTS_AT_ONCE


def make_beside(name):
    kind, users, calls = getattr(native, name), native.ProcessGroupNCCL.Options(True), mock.Mock()
    users.config.max_ctas, users.config.net_name, users.split_color = 7, "Socket", 5

    class Watched(kind):
        options = users

        def __init__(self, *args, **named):
            calls.make(*args, **named)
            kept.append(self)
            if CAN_BE_MADE:
                args[3].lazy_init = True
            super().__init__(*args, **named)

    kept.append(theirs := Watched.__new__(Watched))
    group = mock.Mock(bound_device_id=None, rank=lambda: 2)
    with (
        mock.patch.object(compat, "backend_of", return_value=theirs),
        mock.patch.object(dist, "get_global_rank", lambda group, rank: rank + 8),
        mock.patch.multiple(torch.cuda, current_device=lambda: 3, empty_cache=calls.empty_cache),
    ):
        try:
            compat.backend_beside(group, "cuda", [0, 2], "lane", dist.HashStore(), 77)
        except (ValueError, RuntimeError) as error:  # Wrong arguments give a TypeError.
            assert "no GPUs found" in str(error) or "no NVIDIA driver" in str(error), error
    assert [call[0] for call in calls.mock_calls] == ["empty_cache", "make"]
    (_, rank, size, options), named = calls.make.call_args
    assert (rank, size, options.global_ranks_in_group) == (1, 2, [8, 10])
    assert (options.config.max_ctas, options.config.net_name) == (7, "Socket")
    assert options.is_high_priority_stream and options.split_color != 5
    assert options._timeout == timedelta(seconds=77)
    assert options.group_name == getattr(options.config, "comm_name", "disthooks:lane")
    assert options.group_name == "disthooks:lane"
    assert named == ({"device_id": GPU} if name != "ProcessGroupNCCL" and CONNECTS_AT_ONCE else {})


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSES)
def test_our_backend_has_the_users_config_and_gpu_and_room_for_its_buffers(name):
    in_a_process(make_beside, name)


def use_a_group(backend):
    warnings.simplefilter("error", FutureWarning)
    with mock.patch.object(torch.cuda, "is_available", lambda: True):
        assert devices.available_backend(backend) == backend
    options = native.ProcessGroupNCCL.Options()
    options.lazy_init = True
    with mock.patch.object(torch.cuda, "device_count", lambda: 4):
        dist.init_process_group(
            backend, store=dist.HashStore(), rank=0, world_size=1, pg_options=options
        )
    kept.append(group := dist.group.WORLD)
    assert compat.is_nccl(group, "cuda") and not compat.is_gloo(group, "cuda")
    assert not compat.is_connected(group)
    assert compat.timeout_of(group) == 600 == compat.default_timeout(group)
    compat.set_timeout(group, 77)
    assert compat.timeout_of(group) == compat.timeout_of(group, "cuda") == 77


@pytest.mark.slow
@pytest.mark.skipif(not CAN_BE_MADE, reason="this torch makes no NCCL group without a GPU")
@pytest.mark.parametrize("backend", ["nccl", "nccl2", "nccl-lazy"])
def test_a_real_group_is_known_and_takes_a_timeout(backend):
    in_a_process(use_a_group, backend)


if __name__ == "__main__":
    try:
        globals()[sys.argv[1]](*sys.argv[2:])
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)
