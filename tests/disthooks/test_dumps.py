import codecs
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from disthooks import HookRegistry, PassError
from disthooks.cli import main
from disthooks.compat.tracing import fake_world
from disthooks.dump.lines import changed_lines
from tests.helpers import ROOT, all_gather, all_reduce, all_to_all, environment, python

SAMPLE = ROOT / "tests/samples/dump-1"


def program(a, b):
    return all_reduce(a @ a), all_reduce(a), all_gather(b, 3), all_reduce(a, "max")


def lopsided(graph, ctx):
    if ctx.rank == 2:
        ctx.collectives()[-1].node.update_arg(1, "min")


def make_dump(folder, passes="default", ranks=range(3), rows=lambda rank: 4):
    for rank in ranks:
        torch._dynamo.reset()
        with fake_world(rank, 3, {}):
            b, local = torch.ones(5, 2), torch.ones(rows(rank), 4)
            torch._dynamo.mark_dynamic(b, 0)
            compiled = HookRegistry(passes, dump_dir=folder).compile(
                lambda a, b, x: (program(a, b), x @ a)
            )
            compiled(torch.ones(4, 4), b, local)
    return folder


@pytest.fixture
def cli(capsys):
    def run(*args, status=0):
        assert main(list(map(str, args))) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def dump(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "dump"))


def test_a_dump_holds_every_step_and_never_overwrites(tmp_path, cli):
    (mine := tmp_path / "rank0" / "notes.txt").parent.mkdir()
    mine.write_text("mine")
    make_dump(tmp_path, rows=lambda rank: 4 + rank)
    (graph,) = (tmp_path / "rank1").glob("*/*/")
    steps = ["input", "inductor", "merge", "bucket", "same_host", "overlap", "seal"]
    assert [path.stem[3:] for path in sorted(graph.glob("*.txt"))] == steps
    assert "comms.all_reduce.start" in (graph / "03_bucket.txt").read_text()
    report = cli("report", tmp_path)
    assert "ranks 0-2: 1 graph" in report
    assert "4 -> 3" in report
    assert "helpers.py:" in report
    assert "its size is symbolic" in report
    assert "ranks 0-2 agree" in cli("diff", tmp_path)
    make_dump(tmp_path, ranks=[1])
    assert len(list((tmp_path / "rank1").glob("*/*/"))) == 2
    assert mine.read_text() == "mine"


def test_a_damaged_count_of_bytes_is_named(tmp_path, cli):
    (counts,) = make_dump(tmp_path).glob("rank1/*/traffic.json")
    assert "damaged" not in cli("report", tmp_path)
    counts.write_text('{"host": [1], "sent": "many"}')
    assert f"left out {counts}: it is damaged" in cli("report", tmp_path)


def test_diff_and_replay(tmp_path, cli):
    dump = make_dump(tmp_path / "dump", f"{__name__}.lopsided,default")
    difference = cli("diff", dump, status=1)
    assert "ranks part at pass 'lopsided', on collective 3" in difference
    assert "rank 2     all_reduce min float32[16]" in difference
    assert "ranks part at pass 'lopsided'" in cli("replay", dump)
    assert "# after bucket" in cli(
        "replay", dump, "--passes", "default", "--print", "--dump", tmp_path / "again"
    )
    cli("diff", tmp_path / "again")


def fragile(graph, ctx):
    graph.erase_node(graph.output_node())
    raise RuntimeError(f"saw {len(ctx.collectives())} collectives")


def test_a_failing_pass_prints_the_command_that_reproduces_it(cli):
    with pytest.raises(PassError, match="saw 4 collectives") as caught:
        make_dump(None, [fragile])
    command = shlex.split(str(caught.value).split(": disthooks ")[1].splitlines()[0])
    assert "saw 4 collectives" in cli(*command, status=1)
    assert "4 -> 3" in cli(*command, "--passes", "bucket")
    shutil.rmtree(command[1])


def test_an_unwritable_folder_warns_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    make_dump(tmp_path / "file" / "dump")
    assert caplog.text.count("the job goes on") == 1


def test_format_1_opens_whole(cli, tmp_path):
    assert "4 -> 3" in cli("report", SAMPLE, "--html", tmp_path / "page.html")
    assert "note:" not in cli("diff", SAMPLE)
    assert "4 -> 3" in cli("replay", SAMPLE)


def test_a_dump_with_ops_that_no_longer_exist_replays(cli, tmp_path):
    sample = ROOT / "tests/samples/dump-1-data-parallel"
    assert "3 -> 1" in cli("report", sample)
    assert "3 -> 1" in cli("replay", sample, "--dump", tmp_path)
    (text,) = (path.read_text() for path in tmp_path.glob("rank0/*/*_backward/00_input.txt"))
    assert text.count("= aten.clone(") == 3


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote the sample")
def test_a_stored_export_of_a_data_parallel_model_runs():
    program = torch.export.load(ROOT / "tests/samples/exported-1-data-parallel.pt2")
    assert program.module()(torch.ones(1, 3)).tolist() == [[4, 13]]


def edit_record(dump, change):
    (path,) = dump.glob("rank1/*/*/record.json")
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))
    return path


def test_the_page_keeps_graph_text_as_text(dump, cli, tmp_path):
    attack = "<script>alert(1)</script>"
    (tmp_path / "secret.txt").write_text("the secret")

    def tamper(record):
        record["steps"][2].update(name=attack, file=str(tmp_path / "secret.txt"))

    edit_record(dump, tamper).with_name("00_input.txt").write_text(attack)
    cli("report", dump, "--html", page := tmp_path / "page.html")
    assert "&lt;script&gt;" in page.read_text()
    for forbidden in ("<script", "the secret", "http:", "https:"):
        assert forbidden not in page.read_text()


def cut_short(dump):
    edit_record(dump, lambda record: record.update(steps=record["steps"][:2], complete=False))


def foreign_files(dump):
    for name in ("README", "rank0/x/y/record.json", "rankX/20260101-1/0/record.json"):
        (dump / name).parent.mkdir(parents=True, exist_ok=True)
        (dump / name).write_bytes(b"\x80\x04junk")


@pytest.mark.parametrize(
    ("damage", "status", "text"),
    [
        (cut_short, 0, "was cut short"),
        (lambda dump: edit_record(dump, lambda r: first_entry(r).update(later=1)), 0, "0-2 agree"),
        (foreign_files, 0, "ranks 0-2 agree"),
        (lambda dump: shutil.rmtree(dump / "rank1"), 0, "1 of 3 ranks left no dump, rank 1 first"),
        (lambda dump: [path.unlink() for path in list(dump.rglob("*.txt"))], 0, "agree"),
        (
            lambda dump: edit_record(dump, lambda record: record.update(format=99)),
            2,
            "has format 99",
        ),
        (lambda dump: [shutil.rmtree(rank) for rank in list(dump.iterdir())], 2, "holds no dump"),
        (shutil.rmtree, 2, "is not a folder"),
    ],
)
def test_a_damaged_dump(dump, cli, tmp_path, damage, status, text):
    damage(dump)
    assert text in cli("report", dump, "--html", tmp_path / "page.html", status=status)
    assert text in cli("diff", dump, status=status)


def first_entry(record):
    return record["steps"][0]["collectives"][0]["entry"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda dump: edit_record(dump, len).write_text('{"format": 1, "ra'),
        lambda dump: edit_record(dump, len).write_bytes(b"\x80\x04junk"),
        lambda dump: edit_record(dump, len).unlink(),
        lambda dump: edit_record(dump, lambda record: record["steps"][0].update(collectives=[3])),
        lambda dump: edit_record(dump, lambda record: first_entry(record).update(numel=[])),
        lambda dump: edit_record(dump, lambda record: first_entry(record).update(notes=3)),
    ],
)
def test_an_unreadable_record_is_no_agreement(dump, cli, tmp_path, damage):
    (record,) = dump.glob("rank1/*/*/record.json")
    damage(dump)
    report = cli("report", dump, "--html", page := tmp_path / "page.html")
    assert "left out" in report
    assert "left no dump" not in report
    for output in (cli("diff", dump, status=2), report, cli("replay", dump)):
        assert f"cannot be read:\n  {record}" in output
        assert "agree" not in output
    assert "<pre class=part>cannot compare" in page.read_text()


def test_an_unreadable_record_neither_makes_nor_hides_a_difference(dump, cli):
    for graph in list(dump.glob("rank*/*/*")):
        shutil.copytree(graph, graph.with_name("009_inference"))
    next(dump.glob("rank1/*/009_inference/record.json")).write_text("")
    assert "ranks part" not in cli("diff", dump, status=2)
    record = next(dump.glob("rank2/*/009_inference/record.json"))
    record.write_text(record.read_text().replace('"max"', '"min"'))
    assert "ranks part" in cli("diff", dump, status=2)


def enlarge(path):
    os.truncate(path, 4 << 30)  # It takes no room on the disk.


def make_pipe(path):
    path.unlink()
    os.mkfifo(path)


def with_keys(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (enlarge, "it has 4,294,967,296 bytes, and the limit is 512 MiB"),
        (make_pipe, "it is not a plain file"),
        (with_keys(world_size=10**9), "it has 1,000,000,000 ranks, and the limit is 1,048,576"),
        (with_keys(groups=dict.fromkeys(range(1001))), "1,001 groups, and the limit is 1,000"),
        (with_keys(graph=10**400), "its graph is an integer of over 64 bits"),
        (with_keys(rank=1.0), "its rank cannot be 1.0"),
        (with_keys(passes=[{}]), "its passes/0/name is missing"),
    ],
)
def test_a_record_that_is_left_out_is_named_with_the_cause(dump, cli, damage, cause):
    (record,) = dump.glob("rank1/*/*/record.json")
    damage(record)
    assert cause in cli("report", dump)
    assert cause in cli("diff", dump, status=2)
    assert cause in cli("replay", record.parent, status=2)


def test_other_files_beyond_a_limit_are_left_out(dump, cli, tmp_path):
    (graph,) = dump.glob("rank0/*/*/")
    enlarge(graph / "00_input.txt")
    make_pipe(graph / "02_merge.txt")
    (graph / "04_same_host.txt").write_text("\n" * 500_001)
    graph.with_name("traffic.json").write_text(f'{{"host": [0], "sent": {10**400}, "carried": 5}}')
    assert "traffic.json: it is damaged" in cli("report", dump, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    for text in ("limit is 64 MiB", "not a plain file", "limit is 500,000", "comms.check"):
        assert text in page
    enlarge(graph / "post.graph.json")
    assert "the limit is 512 MiB" in cli("replay", dump, status=2)


def test_a_rank_set_beyond_the_limit_is_still_compared(dump, cli):
    for record in dump.rglob("record.json"):
        record.write_text(record.read_text().replace('"0:3:1"', f'"0:{10**30}:1"'))
    assert "ranks 0-2 agree" in cli("diff", dump)


def test_the_page_shows_every_change_of_a_large_graph(dump, cli, tmp_path):
    for step, path in enumerate(sorted(dump.glob("rank0/*/*/*.txt"))):
        path.write_text("".join(f"v{i} = add({min(step, 1) * (i % 2)})\n" for i in range(50_000)))
    cli("report", dump, "--html", page := tmp_path / "page.html")
    assert "inductor: +25000 &minus;25000" in page.read_text()


def test_the_changed_lines_turn_one_text_into_the_other():
    chance = random.Random(0)
    for _ in range(300):
        before, after = (chance.choices("abcdefghij", k=chance.randrange(20)) for _ in range(2))
        after = chance.choice([after, [*before, *after, *before]])
        result, at = [], 0
        for line in changed_lines(before, after):
            if line[0] == "@":
                start = int(line[4:].split(",")[0]) - 1
                result, at = result + before[at:start], start
            else:
                assert line[0] == "+" or line[1] == before[at]
                result, at = result + [line[1]] * (line[0] != "-"), at + (line[0] != "+")
        assert result + before[at:] == after
    moved = changed_lines([*"abcdefgh"], [*"bcdefgha"])
    assert [line for line in moved if line[0] in "+-"] == ["-a", "+a"]


def test_files_with_a_byte_order_mark_read_the_same(dump, cli, tmp_path):
    def outputs():
        report = cli("report", dump, "--html", page := tmp_path / "page.html")
        return report, page.read_text(), cli("diff", dump)

    plain = outputs()
    for path in (*dump.rglob("*.json"), *dump.rglob("*.txt")):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    for path in dump.rglob("03_bucket.txt"):  # as an editor may leave it
        path.write_bytes(path.read_bytes().replace(b"\n", b" \r\n") + b"\r\n")
    assert outputs() == plain
    assert "ranks 0-2 agree" in cli("replay", dump)


STEERING = "\x1b[2J\x07\x9b\r\u202e\ud800"


def steer(data):
    """Puts control characters behind each string in turn, the first of each key."""
    seen = set()

    def places(holder):
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(value, dict | list):
                yield from places(value)
            elif isinstance(value, str) and key not in seen:
                seen.add(key)
                holder[key] += STEERING
                yield
                holder[key] = value

    for _ in places(data):
        yield json.dumps(data)


@pytest.mark.parametrize("name", ["record.json", "post.graph.json"])
def test_no_command_prints_a_dumps_control_characters(dump, capsys, tmp_path, name):
    edit_record(
        dump, lambda record: record.update(complete=False, failure={"message": "it failed"})
    )
    (path,) = dump.glob(f"rank1/*/*/{name}")
    page = tmp_path / "page.html"
    commands = [["diff", dump], ["report", dump, "--html", page], ["diff", dump, "--run", "other"]]
    commands += [["replay", path.parent, "--print", "--passes", f"bucket,{__name__}.fragile"]]
    commands += [["replay", path.parent, "--print"]]
    (dump / "rank0" / "20000101-\x1b[2J" / "000_forward").mkdir(parents=True)
    printed = ""
    for text in steer(json.loads(path.read_text())):
        path.write_text(text)
        for command in commands:
            main(list(map(str, command)))
        printed += "".join(capsys.readouterr()) + page.read_text()
    assert "?[2J???" in printed
    assert printed.replace("\n", "").isprintable()


def test_diff_sees_another_threshold_on_an_all_to_all(tmp_path, cli):
    for rank in range(2):
        torch._dynamo.reset()
        with fake_world(rank, 2, {}):
            hooks = HookRegistry(f"compress:codec=bf16:min_kb={rank}", dump_dir=tmp_path)
            hooks.compile(lambda x: all_to_all(x, [64, 64], [64, 64]))(torch.ones(128, 64))
    difference = cli("diff", tmp_path, status=1)
    assert "ranks part at pass 'compress'" in difference
    assert "min_numel 256" in difference


def test_reading_a_dump_imports_no_torch(tmp_path):
    code = f"from disthooks.cli import main; import sys; main(['report', '{SAMPLE}'])"
    code += "; print('torch' in sys.modules)"
    assert python("-c", code).stdout.endswith("False\n")
    assert "torch._C" not in python("-X", "importtime", "-m", "disthooks", "--help").stderr


@pytest.mark.parametrize("command", [["diff"], ["report", "--html", "page.html"]])
def test_a_reader_that_has_left_gets_no_traceback(command, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    arguments = [sys.executable, "-m", "disthooks", *command, ROOT / "tests/samples/dump-1"]
    options = {"cwd": tmp_path, "env": environment(), "stderr": subprocess.PIPE}
    whole = subprocess.run(arguments, stdout=subprocess.DEVNULL, **options)
    (tmp_path / "page.html").unlink(missing_ok=True)
    cut = subprocess.run(arguments, stdout=writing, **options)
    os.close(writing)
    assert (cut.returncode, cut.stderr) == (whole.returncode, b"")
    assert (tmp_path / "page.html").exists() == ("--html" in command)
