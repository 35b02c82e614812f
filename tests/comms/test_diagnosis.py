"""Who is blamed for a wait, and what a mismatch says. Neither needs a process or a store."""

import json

import pytest

from comms.agreement import mismatch
from comms.agreement.diagnosis import diagnose, stuck_proposals
from comms.agreement.ledger import Ledger
from comms.agreement.plan import Entry, Pipeline, Plan
from comms.agreement.readings import Readings

ALL, PAIR, OTHERS = "0:3:1/0", "0:2:1/1", "1:3:1/2"
SIDE = f"{PAIR}/plain/cpu"


def status(reached=None, **more):
    counts = {name: (count, f"collective {count - 1}") for name, count in (reached or {}).items()}
    return {"process": ["", "1", ""], "heads": {}, "reached": counts, **more}


def waits(ledger=ALL, position=0, reached=None, **more):
    what = f"collective {position}"
    wait = {
        "ledger": ledger,
        "group": ledger[-1],
        "position": position,
        "noun": "collective",
        "what": what,
        "timeout": 600,
        "since": 1.0,
        "seconds": 40.0,
    }
    started = {} if "proposal" in more else {ledger: position + 1}
    return status(started | (reached or {}), blocked=[{**wait, "may_be_skipped": False, **more}])


def readings(*statuses, silent=()):
    now = {rank: {**each, "beat": int(rank not in silent)} for rank, each in enumerate(statuses)}
    return Readings(now, {rank: {**each, "beat": 0} for rank, each in enumerate(statuses)})


@pytest.mark.parametrize(
    ("statuses", "silent", "expected"),
    [
        ([waits(), waits(), status()], [], None),  # merely late
        ([waits(), waits(), status()], [2], None),  # It may hold the GIL.
        ([waits() | {"dead": [2]}, waits(), status()], [2], "rank 2 died"),
        ([waits(broken="reset"), waits(), status()], [2], "rank 2 died"),
        ([waits(), status(left=""), waits()], [], "rank 1 exited"),
        ([waits(), status(left="KeyError: 1"), waits()], [], "rank 1 failed: KeyError: 1"),
        ([waits(), waits(), status(failure="bad", failed_passes=1)], [], "rank 2 failed: bad"),
        (
            [
                waits() | {"failed_passes": 1},
                status({ALL: 1}),
                status(failure="bad", failed_passes=1),
            ],
            [],
            None,
        ),
        (
            [waits(timeout=5, overdue=True), waits(), status()],
            [],
            "rank 2 stalled: no answer in 5 s",
        ),
        # Rank 1 is late only because it waits for rank 2.
        ([waits(PAIR, timeout=5, overdue=True), waits(OTHERS), status()], [], "rank 2 stalled"),
        (
            [waits(may_be_skipped=True), status(left=""), waits(may_be_skipped=True)],
            [],
            "ranks disagree on what comes next",
        ),
        ([waits(PAIR), waits(ALL), waits(ALL)], [], "ranks disagree on the order"),
        ([waits(SIDE, timeout=5), waits(ALL), waits(ALL)], [], None),
        ([waits(SIDE, timeout=5, overdue=True), waits(ALL), waits(ALL)], [], "rank 1 stalled"),
        ([waits(SIDE, timeout=300), waits(ALL), waits(ALL)], [], "ranks disagree on the order"),
        ([waits(SIDE, timeout=5), *[waits(timeout=5)] * 2], [], "ranks disagree on the order"),
        ([waits(PAIR, other_threads=True), waits(ALL), waits(ALL)], [], None),
        ([waits(PAIR, stock="host"), waits(ALL), waits(ALL)], [], "ranks disagree on the order"),
        ([waits(PAIR, stock="host", seconds=3), waits(ALL), waits(ALL)], [], None),
        ([waits(PAIR, stock="device", uncertain=True), waits(ALL), waits(ALL)], [], None),
        # PyTorch's broadcast may need only rank 2, which is free to come.
        ([waits(PAIR), waits(ALL, stock="host"), status()], [], None),
        ([waits(PAIR), waits(ALL), status()], [], "ranks disagree on the order"),
        (
            [*[waits() | {"plain": {}}] * 2, status(plain={"0": (1, "all_reduce")})],
            [],
            "ranks disagree on what",
        ),
        ([waits(position=2, skipped=1), status({ALL: 2}), status({ALL: 1})], [], "ranks disagree"),
    ],
)
def test_the_verdict(statuses, silent, expected):
    verdict = diagnose(readings(*statuses, silent=silent))
    assert verdict is None if expected is None else verdict.text.startswith(expected)
    assert verdict is None or verdict.mismatch == expected.startswith("ranks disagree")


def test_a_rank_that_has_moved_between_the_readings_is_not_stuck():
    stuck = readings(waits(PAIR), waits(ALL), waits(ALL))
    before = {**stuck.before, 0: {**stuck.before[0], "reached": {}}}
    assert diagnose(stuck) and diagnose(Readings(stuck.now, before)) is None


def test_a_proposal_is_stuck_only_in_a_circle_of_waits():
    asks = waits(ALL, proposal="form")
    assert stuck_proposals(readings(asks, waits(PAIR), asks)) == {"form"}
    assert stuck_proposals(readings(asks, status(), asks)) == set()


PIPELINE = Pipeline("p", ("join", "pack"), ("shrink",))


def explain(*entries, pipelines=(PIPELINE, PIPELINE)):
    reports = {}
    for rank, (entry, pipeline) in enumerate(zip(entries, pipelines, strict=True)):
        ledger = Ledger("0:2:1/0")
        ledger.announce(
            Plan([Entry("all_reduce", "0", "sum", "float32", 8, **entry)], "0", pipeline), ()
        )
        reports[rank] = json.loads(json.dumps(mismatch.report(ledger)))
    return mismatch.explain(reports, {"0": "dp"})


@pytest.mark.parametrize(
    ("first", "second", "advice"),
    [
        ({"origins": (0, 1), "changed_by": ("join",)}, {}, "p,-join,-pack"),
        (
            {"origins": (0, 1), "changed_by": ("join",)},
            {"origins": (0, 1), "parts": (4, 4), "changed_by": ("pack",)},
            "p,-join",
        ),
        ({"origins": (0, 1), "changed_by": ("pack",)}, {}, "p,-pack"),
        ({"codec": "int8", "changed_by": ("shrink",)}, {}, "p,-shrink"),
        ({"origins": (0, 1), "changed_by": ("mine", "pack")}, {}, None),
    ],
)
def test_advice_names_the_fewest_passes_to_leave_out(first, second, advice):
    text = explain(first, second)
    assert text.startswith("ranks disagree on collective 0 of group 'dp'")
    assert f"use the pipeline {advice}\n" in text if advice else "use the pipeline" not in text


def test_equal_entries_agree_and_other_pipelines_are_shown():
    assert explain({"source": "a.py:1"}, {"source": "b.py:2"}) is None
    text = explain({"route": "same_host"}, {}, pipelines=(Pipeline("p"), None))
    assert "rank 0  'p'\n  rank 1  uncompiled" in text
