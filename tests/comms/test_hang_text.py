"""The message about a long wait, for a job of 1,024 ranks in groups of 8 and of 128."""

import pytest

from comms.agreement.readings import Readings
from comms.watch.hang_text import explain, long_waiters

SIZE = 1024


def stack(*functions):
    return [("train.py", line, name, [line]) for line, name in enumerate(functions, 1)]


def rank_status(rank, absent, frames):
    """Each rank runs a collective on its host, and then one with the same place on all hosts."""
    host = rank - rank % 8
    near, far = f"{host}:{host + 8}:1/{host}", f"{rank % 8}:{SIZE}:8/{SIZE + rank % 8}"
    status = {"beat": 1, "process": ["", "1", ""], "heads": {}, "reached": {}, "stack": frames}
    if rank not in absent:
        has_passed = absent.isdisjoint(range(host, host + 8))
        ledger, kind = (far, "reduce_scatter") if has_passed else (near, "all_gather")
        what = f"collective 0 of group '{ledger.partition('/')[2]}': {kind}  train.py:9"
        wait = {"ledger": ledger, "position": 0, "noun": "collective", "what": what, "timeout": 600}
        status["blocked"] = [{**wait, "since": 1.0, "seconds": 31.0}]
        status["reached"] = {near: (1, ""), far: (int(has_passed), "")}
    return status


def message(absent, stack_of):
    now = {
        r: rank_status(r, absent, stack_of(r) if r in absent else stack("step"))
        for r in range(SIZE)
    }
    readings = Readings(now, {rank: {**each, "beat": 0} for rank, each in now.items()})
    return explain(readings, long_waiters(readings)).text


def test_one_rank_holds_up_all_others():
    assert message({517}, lambda _: stack("main", "load")).splitlines() == [
        "ranks 0-516, 518-1023 have waited 31 s for rank 517, which is busy elsewhere",
        "  ranks 0-511, 520-1023   wait for ranks 512-519 in collective 0 of group '1024': "
        "reduce_scatter  train.py:9, and in 7 more like it",
        "  ranks 512-516, 518-519  wait for rank 517 in another collective, collective 0 of group "
        "'512': all_gather  train.py:9",
        "The stack of rank 517, innermost last:",
        "  train.py:1 in main",
        "  train.py:2 in load",
    ]


def test_equal_stacks_are_folded_and_the_odd_one_comes_first():
    text = message({*range(0, SIZE, 16)}, lambda r: stack("main", "odd" if r == 48 else "load"))
    assert text.count("The stack of") == 2 and len(text) < 1000
    assert text.index("stack of rank 48,") < text.index(
        "stack of ranks 0, 16, 32, 64, 80, 96 and 57"
    )


def test_many_different_stacks_still_give_a_short_message():
    text = message({*range(0, SIZE, 3)}, lambda rank: stack(*[f"f{rank}"] * 60))
    assert len(text.splitlines()) < 70 and len(text) < 3000 and "Not shown: the stacks of" in text


@pytest.mark.parametrize(("seconds", "is_named"), [(31.0, True), (1.0, False)])
def test_the_link_is_blamed_only_if_all_ranks_have_been_present_for_long(seconds, is_named):
    now = {rank: rank_status(rank, set(), stack("step")) for rank in range(SIZE)}
    for rank in range(8):
        now[rank]["blocked"][0]["seconds"] = seconds
    readings = Readings(now, {rank: {**each, "beat": 0} for rank, each in now.items()})
    found = explain(readings, long_waiters(readings))
    assert "although all ranks are present" in found.text if is_named else found is None
