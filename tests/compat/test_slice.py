"""A quick part of `make compat`."""

import os

import pytest

from tests.compat import table
from tests.compat.compare import compare
from tests.helpers import cpu_only, on_ranks

pytestmark = cpu_only


@pytest.mark.parametrize(
    ("name", "way"), [("modernbert", "disthooks"), ("resnet", "disthooks"), ("clip", "sharded")]
)
@pytest.mark.usefixtures("shared_graphs")
def test_it_trains_as_it_does_eagerly(name, way):
    assert all(on_ranks(compare, 2, name, way))


def crashes(name, way):
    if (name, way) in {("bert", "stock"), ("bert", "disthooks"), ("vit", "disthooks")}:
        os._exit(3)
    return 1


def test_only_a_failure_that_stock_does_not_share_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(table, "compare", crashes)
    assert [table.report(["bert"]), table.report(["vit", "t5"])] == [0, 1]
    printed = capsys.readouterr().out
    assert "exited with 3" in printed
    assert "stock torch.compile handles 2.\ndisthooks handles 1 of those" in printed
