"""`disthooks diff` judges a collective as the check at run time does."""

import dataclasses
import itertools
import json
from pathlib import Path

import pytest

from comms.agreement.plan import Entry
from disthooks.dump.diff import Finding, compare
from disthooks.dump.reader import Dump, GraphDump


def finding_on(*entries):
    """Of `diff`, on ranks that run one collective each. None stands for a rank without a dump."""

    def graph(entry):
        data = json.loads(json.dumps(entry.to_json()))
        collective = {"circle": f"0:{len(entries)}:1", "entry": data, "text": entry.describe()}
        step = {"stage": "pre", "name": "input", "collectives": [collective]}
        record = {"phase": "forward", "recompile": False, "complete": True, "group_names": {}}
        return GraphDump(Path(), record | {"steps": [step]})

    return compare(Dump("", {rank: [graph(each)] for rank, each in enumerate(entries) if each}))


VALUES = {
    "kind": ["all_reduce", "all_to_all"],
    "group": ["", "1"],
    "op": ["", "max"],
    "dtype": ["", "float16"],
    "numel": [0, 8, 16, None],
    "parts": [(), (4, 4)],
    "codec": ["", "int8", "bf16"],
    "widths": [(4,), (8,)],
    "min_numel": [0, 8, 9, 100],
    "route": ["", "same_host"],
    "origins": [(0,), (), (0, 1)],
    "names": [(), ("weight",)],
    "notes": [(), ("piece 1",)],
    "added_after": [0, 1],
    "splits": [(), (1, 1, 1, 1)],
    "slots": [(), (0, 1)],
    "direct": [0, 1],
    "source": ["", "model.py:1"],
    "changed_by": [(), ("bucket",)],
}


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Entry)])
def test_diff_judges_each_field_as_the_run_time_does(name):
    interacting = ("kind", "numel", "codec", "min_numel")
    for values in itertools.product(*(VALUES[each] for each in interacting)):
        base = Entry(**dict(zip(interacting, values, strict=True)))
        for pair in itertools.combinations_with_replacement(VALUES[name], 2):
            entries = [dataclasses.replace(base, **{name: value}) for value in pair]
            sizes = {each.numel for each in entries} - {None} or range(102)
            agree = all(
                len({each.value(size if each.numel is None else each.numel) for each in entries})
                == 1
                for size in sizes
            )
            finding, words = finding_on(*entries)
            assert finding == (Finding.AGREE if agree else Finding.DIVERGE), entries
            if not agree and name != "group":
                assert "ranks 0-1" not in words  # Their rows show the difference.


@pytest.mark.parametrize("third", [(1,) * 6, (), None], ids=["known", "symbolic", "no dump"])
@pytest.mark.parametrize(("expected", "finding"), [(2, Finding.AGREE), (3, Finding.DIVERGE)])
def test_each_rank_must_expect_what_the_others_send(third, expected, finding):
    splits = [(1, 1, 1, 1, 2, 1), (expected, 1, 1, 1, 1, 1), third]
    entries = [None if each is None else Entry("all_to_all", splits=each) for each in splits]
    assert finding_on(*entries)[0] == finding
