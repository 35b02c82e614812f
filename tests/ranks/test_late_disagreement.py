"""Ranks that part after their graphs have passed the check."""

import time

import pytest
import torch

import comms
import disthooks
from comms import RankMismatchError
from tests.helpers import (
    all_reduce,
    cpu_only,
    outcomes,
)
from tests.ranks.sums import is_odd


def later(how, passes):
    """Both graphs have passed their check before the ranks part."""
    comms.init_comms(timeout=100)
    hooks = disthooks.HookRegistry(passes)
    total, peak = (
        hooks.compile(lambda x: all_reduce(x), dynamic=True),
        hooks.compile(lambda x: all_reduce(x, "max")),
    )
    x = torch.ones(8)
    for _ in range(3):
        total(x), peak(x)
    started, parted = (
        time.monotonic(),
        {
            "combination": lambda: peak(x),
            "eager": lambda: all_reduce(x),
            "size": lambda: total(x[:6].clone()),
        },
    )
    try:
        parted[how]() if is_odd() else total(x)
        while time.monotonic() - started < 30:
            total(x)
    except RankMismatchError as error:
        return str(error)


@cpu_only
@pytest.mark.parametrize(
    ("how", "passes", "text"),
    [
        ("combination", "default", "collective 6"),
        ("combination", "", "collective 6"),
        ("eager", "default", "uncompiled"),
        ("eager", "", "uncompiled"),
        ("size", "default", "float32[6]"),
        ("size", "", "float32[6]"),
    ],
)
def test_later_disagreements_come_long_before_the_timeout(how, passes, text):
    results = outcomes(later, 2, how, passes)
    for outcome in results[:1] if how == "eager" else results:
        assert text in outcome.result, outcome


def mismatch_in_the_last_step():
    with comms.init_comms():
        hooks = disthooks.HookRegistry("")
        total, peak = (
            hooks.compile(lambda x: all_reduce(x)),
            hooks.compile(lambda x: all_reduce(x, "max")),
        )
        for step in (total, peak, peak if is_odd() else total):
            step(torch.ones(8))


@cpu_only
def test_closing_the_world_raises_what_no_step_did():
    assert any(
        isinstance(outcome.error, RankMismatchError)
        for outcome in outcomes(mismatch_in_the_last_step, 2)
    )
