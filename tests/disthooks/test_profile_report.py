"""`report` on the kept profile, in which rank 2 of 3 is 50 ms late, and on damaged copies of it."""

import json
import os
import random
import re
import shutil
import statistics

import pytest

from disthooks.cli import main
from tests.helpers import ROOT, python

SAMPLE = ROOT / "tests/samples/profile-1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "profile")


@pytest.fixture
def report(tmp_path, capsys):
    def run(folder, status=0):
        files = ["--html", str(tmp_path / "page.html"), "--trace", str(tmp_path / "trace.json")]
        found = main(["report", str(folder), *files])
        assert found == status or status is None
        return "".join(capsys.readouterr())

    return run


def file_of(folder, rank):
    (path,) = folder.glob(f"rank{rank}/*/profile.json")
    return path


def edit(folder, rank, change):
    record = json.loads(file_of(folder, rank).read_text())
    change(record)
    file_of(folder, rank).write_text(json.dumps(record))


def test_format_1_opens(report, tmp_path):
    out = report(SAMPLE)
    assert re.search(r"Communication blocked \d+% of the time", out)
    assert re.search(r"Rank 2 keeps the others waiting, by (4[5-9]|5[0-5]) ms a step", out)
    assert "all_reduce avg float32 as int8" in out and "embed.weight" in out
    assert "<title>rank 2: late" in (tmp_path / "page.html").read_text()


def test_format_1_opens_with_findings(report):
    """That job was killed while rank 1 stuck. Rank 0 had a NaN before, and rank 2 large batches."""
    _, hang, nan, outlier, *_ = report(SAMPLE.with_name("profile-1-findings")).split("\n\n")
    assert hang.startswith("A wait had not ended: ranks 0, 2") and hang.endswith("in next_batch")
    assert "step 50" in nan and "rank 0 alone" in nan and "it was rank 2" in outlier


def test_the_timeline_does_not_rely_on_the_clocks_of_hosts(folder, report, tmp_path):
    def an_hour_ahead(record):
        for row in record["recent_calls"]:
            row[2:] = [time + 3_600_000_000 for time in row[2:]]
        for row in record["recent_steps"]:
            row[:2] = [time + 3_600_000_000 for time in row[:2]]

    before = report(folder)
    edit(folder, 2, an_hour_ahead)
    assert report(folder) == before
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    waits = [e for e in events if e["name"].startswith("wait for")]
    ends = [
        {e["args"]["number"]: e["ts"] + e["dur"] for e in waits if e["pid"] % 10 == p}
        for p in (0, 2)
    ]
    assert abs(statistics.median(ends[0][n] - ends[1][n] for n in ends[0])) < 5000


def test_256_ranks(tmp_path, report):
    for rank in range(256):
        path = file_of(SAMPLE, 2 if rank == 77 else 0)
        (copy := tmp_path / f"many/rank{rank}" / path.parent.name).mkdir(parents=True)
        record = json.loads(path.read_text()) | {"world_size": 256}
        (copy / path.name).write_text(json.dumps(record))
    assert "Rank 77 keeps the others waiting" in report(tmp_path / "many")


def test_a_partial_folder_gives_what_it_has(folder, report):
    shutil.rmtree(folder / "rank0")
    assert "1 of 3 ranks left no profile" in (out := report(folder)) and "Rank 2 keeps" in out
    file_of(folder, 1).write_text("{")
    assert f"left out {file_of(folder, 1)}" in report(folder)
    file_of(folder, 2).write_text("")
    assert "no profile in" in report(folder, status=2)


def test_a_newer_format_asks_for_an_upgrade(folder, report):
    edit(folder, 0, lambda record: record.update(format=2))
    assert "Upgrade it" in report(folder, status=2)


def test_a_dump_alone_has_no_timeline(report):
    assert "--trace needs a profile" in report(ROOT / "tests/samples/dump-1", status=2)


def test_a_job_too_short_to_be_steady_says_so(folder, report):
    for rank in range(3):
        edit(folder, rank, lambda r: r.update(apart=[], steady={"steps": 0, "us": 0, "sites": []}))
    assert "No step was steady" in report(folder)


def test_a_name_stays_text(folder, report, tmp_path):
    for rank in range(3):
        edit(folder, rank, lambda r: [s.update(source="<img {x}>\x1b[2J") for s in r["sites"]])
    assert "<img {x}>?[2J" in report(folder)
    assert "<img" not in (tmp_path / "page.html").read_text()


def finding(key, kind, time, text):
    return {"key": key, "kind": kind, "time": time, "text": text}


def test_it_opens_with_what_the_job_reported(folder, report, tmp_path):
    first = [finding("eval", "hang", 1, "old"), finding("failure", "failure", 9, "a later echo")]
    second = [finding("eval", "pause", 2, "<b>\x1b[2J"), finding("failure", "failure", 8, "cause")]
    edit(folder, 0, lambda record: record.update(findings=first))
    edit(
        folder, 1, lambda record: record.update(findings=[*second, finding("", "new kind", 0, "")])
    )
    assert report(folder).split("\n\n")[1:3] == ["The job failed: cause", "A pause: <b>?[2J"]
    assert "A pause: &lt;b&gt;" in (tmp_path / "page.html").read_text()


def test_no_two_spans_of_a_track_overlap(folder, report, tmp_path):
    """On a GPU, several streams can be blocked at once."""
    calls = [[0, n, 100 * n, 100 * n + 150, 100 * n + 160, 100 * n + 400] for n in range(9)]
    edit(folder, 0, lambda record: record.update(recent_calls=calls))
    report(folder)
    ends, events = {}, json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [each for each in events if "number" in each.get("args", ()) and each["pid"] % 10 == 0]
    for span in sorted(spans, key=lambda each: each["ts"]):
        assert span["ts"] >= ends.get(span["tid"], 0)
        ends[span["tid"]] = span["ts"] + span["dur"]
    assert len(spans) == 27


def test_a_terminal_without_accents_gets_the_report(folder):
    edit(folder, 0, lambda r: [s.update(source="modèle.py:3") for s in r["sites"]])
    out = python("-m", "disthooks", "report", str(folder), PYTHONIOENCODING="ascii").stdout
    assert "mod?le.py:3" in out


def test_a_profile_that_is_too_large_or_no_plain_file_is_left_out(folder, report):
    os.truncate(file_of(folder, 0), 4 << 30)
    (pipe := file_of(folder, 1)).unlink()
    os.mkfifo(pipe)
    out = report(folder)
    assert "it has 4,294,967,296 bytes, and the limit is 64 MiB" in out
    assert f"left out {pipe}: it is not a plain file" in out


def test_no_damage_gives_a_traceback(folder, report):
    edit(folder, 0, lambda record: record.update(findings=[finding("a", "hang", 1.5, "text")]))
    chance, whole = random.Random(0), file_of(folder, 0).read_text()
    for _ in range(200):
        holder = record = json.loads(whole)
        while True:
            key = chance.choice(list(holder if isinstance(holder, dict) else range(len(holder))))
            if not (isinstance(holder[key], dict | list) and holder[key]) or chance.random() < 0.1:
                break
            holder = holder[key]
        holder[key] = chance.choice([None, -1, 0, 10**400, float("nan"), "", [], {}, [[]], True])
        file_of(folder, 0).write_text(json.dumps(record))
        assert re.search("Communication blocked|Upgrade", report(folder, None))
