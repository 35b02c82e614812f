"""`codec=auto`, and what is said about bytes and links. A slow link is Gloo with a delay."""

import logging
import re
import time

import pytest
import torch
import torch.distributed as dist

import comms
import disthooks
from comms.transport import speeds
from comms.transport.backend import Backend
from comms.transport.speeds import Speeds
from disthooks.cli import main
from tests.helpers import (
    all_reduce,
    assert_same_on_all_ranks,
    cpu_only,
    messages_logged,
    needs_fbgemm,
    on_ranks,
    relative_error,
)

pytestmark = [cpu_only, needs_fbgemm]


def slow_down_the_link(bytes_a_second=20e6):
    real = Backend.all_reduce

    def slowly(backend, inputs, *rest):
        time.sleep(inputs[0].nbytes / bytes_a_second)
        return real(backend, inputs, *rest)

    Backend.all_reduce = slowly


def slow_down_the_codec():
    real = speeds.kernels_for

    def slow_kernels(*args):
        kernels = real(*args)
        encode = kernels.encode
        kernels.encode = lambda *args: time.sleep(0.2) or encode(*args)
        return kernels

    speeds.kernels_for = slow_kernels


def what_auto_does(slow_down):
    slow_down()
    x = torch.randn(50_000, generator=torch.Generator().manual_seed(dist.get_rank()))
    with messages_logged(logging.INFO) as messages:
        for _ in range(2):
            total = comms.all_reduce(x, codec="auto")
    assert_same_on_all_ranks(total)
    error = relative_error(total, all_reduce(x))
    assert error < 0.015
    return error > 1e-4, [message for message in messages if "codec=auto" in message]


@pytest.mark.parametrize(
    ("hosts", "slow_down", "encodes", "said"),
    [
        ("aa", slow_down_the_link, False, "exactly under codec=auto: it has no link"),
        ("aab", slow_down_the_link, True, r"as int8 .* link carries 0\.\d+ Gbit/s, and int8"),
        ("abc", slow_down_the_link, True, "as int8"),
        ("aabb", slow_down_the_codec, False, "exactly .* link carries"),
    ],
)
def test_it_encodes_only_where_that_pays_and_says_so_once(hosts, slow_down, encodes, said):
    choices, logs = zip(*on_ranks(what_auto_does, hosts, slow_down), strict=True)
    assert set(choices) == {encodes}
    (message,) = (message for log in logs for message in log)
    assert re.search(said, message)


def test_16_bit_floats_need_a_slower_link_to_gain():
    assert Speeds(link=1e9, codec=1e10).favour_encoding(torch.float32)
    assert not Speeds(link=1e9, codec=1e10).favour_encoding(torch.bfloat16)
    assert Speeds(link=1e8, codec=1e10).favour_encoding(torch.bfloat16)


def diagnose_and_dump(folder):
    slow_down_the_link()
    assert main(["doctor"]) == 0
    comms.init_comms().close()  # The dump is to count only what follows.
    hooks = disthooks.HookRegistry("default,compress:codec=auto", dump_dir=folder)
    step = hooks.compile(lambda x: all_reduce(x))
    for _ in range(2):
        step(torch.ones(1 << 20))


def test_doctor_and_report_on_two_hosts(tmp_path, capfd):
    on_ranks(diagnose_and_dump, "aba", tmp_path)
    output = capfd.readouterr().out
    assert re.search(r"hosts +2: ranks 0, 2; rank 1\n", output)
    assert re.search(r"link +an all-reduce runs at 0\.\d+ Gbit/s; int8 keeps up", output)
    assert re.search(r"pipeline +default,compress:codec=auto", output)
    assert main(["report", str(tmp_path)]) == 0
    hosts = re.findall(r"(ranks? [\d, ]+?) +\S+ MiB +(\S+) times the 8 MiB", capfd.readouterr().out)
    assert [ranks for ranks, _ in hosts] == ["ranks 0, 2", "rank 1"]
    assert [share for _, share in hosts] == ["0.26"] * 2
