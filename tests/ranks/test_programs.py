"""The default pipeline equals eager. `python -m tests.measure.programs` runs many more."""

import pytest
import torch
import torch.distributed as dist

import disthooks
from tests import programs, row_programs
from tests.helpers import CLUSTERS, all_reduce, cpu_only, on_ranks, reduce_scatter


@pytest.mark.parametrize(
    ("size", "passes"), [(2, "default"), (3, "default"), (3, "default,-same_host")]
)
def test_random_programs(size, passes):
    seeds = range(40 * size, 40 * size + 40)
    programs.assert_passes_fired(on_ranks(programs.check, size, seeds, False, passes))


def test_random_programs_with_the_passes_that_cut():
    passes = "default,sequence_parallel,chunk:min_kb=0"
    programs.assert_passes_fired(on_ranks(programs.check, 3, range(120, 160), False, passes))


@pytest.mark.parametrize(
    ("size", "passes", "counts"),
    [
        (2, "chunk:min_kb=0:pieces=3", ["chunked"]),
        (3, "default,sequence_parallel", ["cut by tokens"]),
        (3, "default,sequence_parallel,chunk:min_kb=0:pieces=2", ["cut by tokens", "chunked"]),
    ],
)
def test_random_programs_of_matmuls_and_norms(size, passes, counts):
    for found in on_ranks(row_programs.check, size, range(16), passes):
        assert all(found[what] >= 3 for what in counts), found


@cpu_only
@pytest.mark.parametrize("hosts", CLUSTERS)
def test_random_programs_on_several_hosts(hosts):
    programs.assert_passes_fired(on_ranks(programs.check, hosts, range(20), False))


@cpu_only
@pytest.mark.parametrize("hosts", ["ab", "abc", "aabb"])
def test_programs_that_are_swapped_later_give_no_wrong_value(hosts):
    seeds = range(10 * len(hosts), 10 * len(hosts) + 6)
    by_seed = list(zip(*on_ranks(programs.swap, hosts, seeds), strict=True))
    assert len(by_seed) == len(seeds)
    assert all(disthooks.RankMismatchError in errors for errors in by_seed)


def test_a_merged_sum_keeps_a_term_that_has_other_readers():
    on_ranks(programs.check, 2, [2000018], False)


@pytest.mark.parametrize("size", [2, 3])
def test_random_programs_through_inductor(size):
    on_ranks(programs.check, size, range(3 * size, 3 * size + 3), True)


def merged_layouts():
    size = dist.get_world_size()

    def program(a, b):
        total = all_reduce(a).T + all_reduce(b).T
        rows = reduce_scatter(a, size).flatten() + reduce_scatter(b.flatten(), size)
        return total.as_strided((2, 2), (1, 4)) + 0, total.T.view(torch.int16) + 0, rows

    compiled = disthooks.HookRegistry("merge").compile(program)
    for rows in (2 * size, 3 * size, 4 * size):  # From the second on, the size is symbolic.
        a, b = torch.randint(9, (2, rows, 4)).float().unbind()
        torch.testing.assert_close(compiled(a.clone(), b.clone()), program(a, b))


def bucketed_layouts():
    def program(a, b):
        return [all_reduce(x).as_strided((2,), (1,), 0) + 0 for x in (a, b)]

    inputs = torch.randint(9, (2, 4)).float()
    compiled = disthooks.HookRegistry("bucket").compile(program)
    torch.testing.assert_close(compiled(*map(torch.clone, inputs)), program(*inputs))


@cpu_only
def test_each_result_of_a_bucket_begins_its_storage():
    on_ranks(bucketed_layouts, 2)


def test_a_merged_sum_keeps_its_strides_and_symbolic_size():
    on_ranks(merged_layouts, 3)
