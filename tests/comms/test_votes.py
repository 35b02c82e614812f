import pickle

import torch.distributed as dist

from comms.agreement.ledger import Ledger, members_of, rank_set_of
from comms.agreement.plan import Entry, Plan
from comms.agreement.question import ask
from comms.agreement.store import JobStore
from comms.agreement.votes import Ballots


def entry(numel, op="sum"):
    return Entry("all_reduce", "0", op, "float32", numel)


def test_the_hash_ignores_graph_breaks_and_which_sizes_are_symbolic():
    whole, broken, other = (Ledger("0:2:1") for _ in range(3))
    whole.announce(Plan([entry(4), entry(8), entry(9)], "0"), ())
    broken.announce(Plan([entry(4)], "0"), ())
    broken.announce(Plan([entry(None), entry(9)], "0"), (8,))
    other.announce(Plan([entry(8), entry(4), entry(9)], "0"), ())
    assert whole.head == broken.head != other.head
    assert whole.line(2).hash == broken.line(2).hash == whole.head[1]


def test_circles():
    for members in ([0, 1, 2], [3], [1, 5, 9], [0, 1, 7]):
        assert members_of(rank_set_of(members[::-1])) == members


def vote(store, ops):
    ledgers = [Ledger(f"0:{len(ops)}:1") for _ in ops]
    views = [JobStore(store) for _ in ops]
    ballots = [Ballots(view, ledgers[rank], rank) for rank, view in enumerate(views)]
    for view, ledger, op in zip(views, ledgers, ops, strict=True):
        view.follow()
        if op:
            ledger.announce(Plan([entry(4, op)], "0"), ())
    dissent = [[each.poll() for each in ballots] for _ in range(2)][-1]
    return dissent, [ledger.verified for ledger in ledgers]


def test_votes_of_an_earlier_attempt_do_not_count():
    store = dist.HashStore()
    assert vote(store, ["sum"] * 33) == ([None] * 33, [1] * 33)
    assert vote(store, ["sum"] * 32 + [None]) == ([None] * 33, [0] * 33)
    assert vote(store, ["sum"] * 32 + ["max"]) == ([0] * 33, [0] * 33)


def test_the_store_is_read_as_data():
    view = JobStore(dist.HashStore())
    view.root.set(f"{view.epoch}/alarm", pickle.dumps({"a": 1}))
    assert view.read("alarm") is None
    assert view.read("absent") is None


def test_a_question_has_each_ranks_latest_answer_and_the_first_outcome():
    store = dist.HashStore()
    question = ask(store, "topic", [1, 4, 7], 7, "old")
    ask(store, "other topic", [1, 4, 7], 4, None)
    question.answer(1, {"a": [1]})
    assert (question.is_answered(), question.missing(), question.outcome()) == (False, [4], None)
    question.answer(4, None)
    assert question.is_answered()
    question.answer(7, "new")
    assert [*question.answers().items()] == [(1, {"a": [1]}), (4, None), (7, "new")]
    assert [question.decide(0), question.decide(1), question.outcome()] == [0, 0, 0]


def test_a_tcp_store_returns_the_reports_of_a_large_job():
    store, report = dist.TCPStore("127.0.0.1", 0, is_master=True), "x" * 20_000
    for rank in range(1024):
        question = ask(store, "reports", range(1024), rank, report)
    assert question.answers() == dict.fromkeys(range(1024), report)
