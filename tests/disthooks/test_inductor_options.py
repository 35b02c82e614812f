"""Inductor's own passes over collectives either work, or the user hears that they do not."""

import pytest
import torch
import torch.distributed as dist

from comms.text import warn_once
from disthooks import HookRegistry
from tests.helpers import all_reduce, cache_hits, on_ranks

BUCKETING = {"bucket_all_reduces_fx": "all"}
NO_EFFECT = "has no effect on collectives"


def square(x):
    return x @ x


@pytest.mark.parametrize(
    ("option", "value", "ours"),
    [
        ("bucket_all_reduces_fx", "all", "bucket"),
        ("bucket_all_gathers_fx", "all", "bucket"),
        ("bucket_reduce_scatters_fx", "all", "bucket"),
        ("reorder_for_compute_comm_overlap", True, "overlap"),
    ],
)
def test_it_is_said_once_from_a_warm_cache_too(option, value, ours, fake_groups, caplog):
    for hits in (0, 1):
        torch._dynamo.reset()
        warn_once.cache_clear()
        caplog.clear()
        HookRegistry("").compile(square, options={option: value})(torch.ones(2, 2))
        assert cache_hits() == hits
        assert caplog.text.count(f"{option} {NO_EFFECT}") == 1
        assert f"Our {ours!r} pass" in caplog.text


def test_only_hooks_that_hide_collectives_say_so(fake_groups, caplog):
    HookRegistry().compile(square)(torch.ones(2, 2))
    HookRegistry("", check_ranks=False).compile(square, options=BUCKETING)(torch.ones(2, 2))
    assert NO_EFFECT not in caplog.text
    with HookRegistry(check_ranks=False).install(), torch._inductor.config.patch(BUCKETING):
        torch.compile(square)(torch.ones(2, 2))
    assert NO_EFFECT in caplog.text


def two_sums(x, y):
    return all_reduce(x), all_reduce(y)


def all_reduces_with_the_remedy():
    compiled = HookRegistry("", check_ranks=False).compile(two_sums, options=BUCKETING)
    x, y = torch.ones(4), torch.full((4,), float(dist.get_rank()))
    torch.testing.assert_close(compiled(x, y), two_sums(x, y))
    with torch.profiler.profile() as profile:
        compiled(x, y)
    return sum(event.name == "c10d::allreduce_" for event in profile.events())


@pytest.mark.slow
def test_the_remedy_keeps_inductors_bucketing():
    assert on_ranks(all_reduces_with_the_remedy, 2) == [1, 1]
