"""The default pipeline equals eager. `python -m tests.measure.programs` runs many more."""

import pytest
import torch
import torch.distributed as dist

import disthooks
from tests import programs
from tests.helpers import CLUSTERS, all_reduce, cpu_only, on_ranks, reduce_scatter


@pytest.mark.parametrize(
    ("size", "passes"), [(2, "default"), (3, "default"), (3, "default,-same_host")]
)
def test_random_programs(size, passes):
    seeds = range(40 * size, 40 * size + 40)
    programs.assert_passes_fired(on_ranks(programs.check, size, seeds, False, passes))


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


def test_a_merged_sum_keeps_its_strides_and_symbolic_size():
    on_ranks(merged_layouts, 3)
