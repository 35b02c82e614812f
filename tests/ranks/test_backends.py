"""Making and closing our own backends. Gloo carries the values, and NCCL's aborts are modelled."""

import json
import os
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import comms
from comms import compat
from comms.job import state, teardown
from tests.helpers import cpu_only, messages_logged, needs_fbgemm, on_ranks
from tests.ranks.test_nccl_path import take_gloo_for_nccl

pytestmark = cpu_only


def warnings_of_two_sums():
    with messages_logged() as warnings:
        for _ in range(2):
            assert comms.all_reduce(torch.ones(1)) == dist.get_world_size()
    return [each for each in warnings if "not known as Gloo or NCCL" in each]


def on_a_wrapped_backend():
    assert not warnings_of_two_sums()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.PrefixStore("wrapped", compat.default_store())
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    return warnings_of_two_sums()


@pytest.mark.parametrize("size", [2, 3])
def test_an_unknown_backend_is_named_once(size):
    for (warning,) in on_ranks(on_a_wrapped_backend, size):
        assert "'gloo' is a _ProcessGroupWrapper" in warning


def take_the_route(launch_order=None):
    take_gloo_for_nccl()
    os.environ.pop("NCCL_LAUNCH_ORDER_IMPLICIT", None)
    if launch_order:
        os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = launch_order
    with messages_logged() as warnings:
        comms.all_reduce(torch.ones(5000), codec="bf16")
    assert os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == launch_order
    return sum("NCCL_LAUNCH_ORDER_IMPLICIT=1" in each for each in warnings)


@needs_fbgemm
@pytest.mark.parametrize(("launch_order", "said"), [(None, 1), ("1", 0), ("0", 0)])
def test_the_route_asks_for_nccls_launch_order(launch_order, said):
    assert on_ranks(take_the_route, "aab", launch_order) == [said, 0, 0]


def names_in_the_flight_recorder():
    take_the_route()
    dist.barrier()
    entries = json.loads(compat._native._dump_fr_trace_json(True, False))["entries"]
    return {entry["process_group"][0] for entry in entries} - {"0"}


@needs_fbgemm
def test_each_of_our_backends_has_a_name_that_its_ranks_share():
    names = on_ranks(names_in_the_flight_recorder, "aabb")
    assert names == [
        {f"disthooks:0:cpu 1:{each}" for each in (f"host:{host}", f"later:{host}", f"lane:{lane}")}
        for host in (0, 2)
        for lane in (0, 1)
    ]


class Nccl:
    """As in NCCL, an abort ends its own kernel at once, and then waits for the kernels ahead."""

    def __init__(self):
        self.aborted, self.ahead, self.is_closed = threading.Event(), [], False

    def abort(self):
        self.aborted.set()
        self.is_closed = all(each.aborted.wait(60) for each in self.ahead)

    def shutdown(self):
        self.is_closed = True


def leave(how, adopt=True, ahead="ours", threads=True):
    """Says whether our backends closed, the user's was aborted and the default group is left."""
    if not adopt:
        dist.destroy_process_group()
    world, job, real = comms.init_comms(), state.current(), compat.backend_of
    world.device, compat._NCCL = torch.device("cuda"), (Nccl,)
    users, ours = Nccl(), [Nccl(), Nccl(), Nccl()]
    ours[0].ahead = {"ours": ours[1:], "the user's": [users], "a lost one": [Nccl()]}[ahead]
    compat.backend_of = lambda group, device: (
        users if device == "cuda" and group is dist.group.WORLD else real(group, device)
    )
    comms.all_reduce(torch.ones(1))
    links = job.communicators["0", "cpu", False].links
    links._own += [([], mock.Mock(backend=each, sent=[])) for each in ours]
    if how == "mismatch":
        with pytest.raises(comms.RankMismatchError):
            comms.all_reduce(torch.ones(1), "max" if world.rank else "sum")
    if not threads:
        threading.Thread.start = mock.Mock(side_effect=RuntimeError("can't create new thread"))
    # Only an adopted job that raises may have to wait for the grace period.
    teardown.GRACE, teardown.DEADLINE = (1 if adopt and how == "error" else 60), 3
    began = time.monotonic()
    world.__exit__(None, MemoryError() if how == "error" else None, None)
    assert time.monotonic() - began < 30
    assert all(each.aborted.is_set() == (how != "success") for each in ours)
    return all(each.is_closed for each in ours), users.aborted.is_set(), dist.is_initialized()


@pytest.mark.parametrize(
    ("arguments", "aborts_the_users", "keeps_the_group"),
    [
        (("success", False), False, False),
        (("error", True), False, True),  # The script may catch the error and use its group.
        (("error", True, "the user's"), True, True),
        (("error", False, "the user's"), True, False),
        (("error", False, "the user's", False), True, False),  # in an exit handler of Python 3.12
        (("mismatch", True, "the user's"), True, True),
    ],
)
@pytest.mark.parametrize("size", [2, 3])
def test_no_abort_waits_behind_another(size, arguments, aborts_the_users, keeps_the_group):
    assert on_ranks(leave, size, *arguments) == [(True, aborts_the_users, keeps_the_group)] * size


def test_an_abort_has_a_deadline(capfd):
    assert on_ranks(leave, 2, "error", False, "a lost one") == [(False, True, True)] * 2
    assert capfd.readouterr().err.count("NCCL did not abort in 3 s") == 2
