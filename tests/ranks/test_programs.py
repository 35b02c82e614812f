"""The default pipeline equals eager. `python -m tests.measure.programs` runs many more."""

import pytest

from tests import programs
from tests.helpers import on_ranks


@pytest.mark.parametrize(
    ("size", "passes"), [(2, "default"), (3, "default"), (3, "default,-same_host")]
)
def test_random_programs(size, passes):
    seeds = range(40 * size, 40 * size + 40)
    programs.assert_passes_fired(on_ranks(programs.check, size, seeds, False, passes))


def test_a_merged_sum_keeps_a_term_that_has_other_readers():
    on_ranks(programs.check, 2, [2000018], False)


@pytest.mark.parametrize("size", [2, 3])
def test_random_programs_through_inductor(size):
    on_ranks(programs.check, size, range(3 * size, 3 * size + 3), True)
