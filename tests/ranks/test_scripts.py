"""The command line and the scripts in launch/."""

import importlib.util
import json
import re
import runpy
import sys

import pytest
import torch

from tests.helpers import ROOT, cpu_only, graphs_compiled, needs_fbgemm, on_ranks, python, torchrun

SCRIPT = """
import sys, torch, torch.distributed as dist
import sibling
dist.init_process_group("gloo")

@torch.compile
def step(a, b):
    a, b = a @ a, b @ b
    dist.all_reduce(a)
    dist.all_reduce(b)
    return a, b

results = step(torch.ones(1, 1), torch.full((1, 1), 10.0))
print([x.item() for x in results], __name__, sys.argv[1:], flush=True)
print("shared" if "memfd:disthooks" in open("/proc/self/maps").read() else "not", flush=True)
dist.destroy_process_group()
"""


@cpu_only
def test_run_an_unchanged_script(tmp_path):
    (tmp_path / "sibling.py").touch()
    (script := tmp_path / "job.py").write_text(SCRIPT)
    arguments = [
        "-m",
        "disthooks",
        "run",
        "--dump",
        tmp_path / "dump",
        script,
        "--passes",
        "mine",
        "-h",
    ]
    output = torchrun(2, *arguments, TORCH_TRACE=tmp_path / "trace")
    assert (
        output.stdout.count("[2.0, 200.0]")
        == output.stdout.count("['--passes', 'mine', '-h']")
        == 2
    )
    assert output.stdout.count("__main__") == output.stdout.count("shared") == 2
    assert "2 -> 1" in python("-m", "disthooks", "report", tmp_path / "dump").stdout
    assert all(
        "disthooks_inference_03_bucket" in log.read_text()
        for log in (tmp_path / "trace").glob("*rank*")
    )
    assert len(list((tmp_path / "trace").glob("*rank*"))) == 2


def test_run_keeps_the_exit_code_and_refuses_bad_input(tmp_path):
    (script := tmp_path / "job.py").write_text("raise SystemExit(7)")
    assert "never ran" in python("-m", "disthooks", "run", script, status=7).stderr
    assert "no script" in python("-m", "disthooks", "run", "absent.py", status=2).stderr
    refused = python("-m", "disthooks", "run", "--passes", "buckit", script, status=2)
    assert refused.stderr == "disthooks: unknown pass 'buckit'; did you mean 'bucket'?\n"


@cpu_only
def test_doctor_tries_each_transport():
    output = torchrun(2, "-m", "disthooks", "doctor").stdout
    assert "BAD" not in output
    assert re.search(r"gloo +an all-reduce.*\n.*same host +an all-reduce", output)
    assert re.search(r"hosts +1: ranks 0-1\n", output)
    assert re.search(r"within a host +an all-reduce runs at \S+ Gbit/s", output)
    assert output.endswith(" default\n")


def example(name, *argv):
    torch.set_default_device(None)  # As under torchrun: the scripts place their own tensors.
    sys.path.insert(0, str(ROOT / "launch"))
    sys.argv = [name, *argv]
    runpy.run_path(str(ROOT / "launch" / name), run_name="__main__")
    return graphs_compiled(), len(torch._dynamo.utils.counters["graph_break"])


def demo(*argv):
    """With one block of the model's four, which are alike and each take seconds to compile."""
    sys.path.insert(0, str(ROOT / "launch"))
    models = importlib.import_module("models")
    make = models.ByteModel
    models.ByteModel = lambda width, depth, context: make(width, 1, context)
    example("train.py", "--steps", "10", "--batch", "2", *argv)


@pytest.mark.usefixtures("shared_graphs")
def test_experts_are_one_graph_for_50_routings():
    assert on_ranks(example, 3, "experts.py") == [(1, 0)] * 3


@needs_fbgemm
@pytest.mark.usefixtures("shared_graphs")
def test_the_recommender_is_captured_without_a_break():
    assert on_ranks(example, 2, "recommender.py") == [(1, 0)] * 2


@needs_fbgemm
@pytest.mark.usefixtures("shared_graphs")
def test_the_demo_learns_with_fewer_bytes(capfd):
    on_ranks(demo, "ab", "--profile")
    output = capfd.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    counts = re.findall(r"([\d,]+) bytes", output)
    before, after, crossed = (int(count.replace(",", "")) for count in counts)
    assert crossed == pytest.approx(2 * after, rel=0.001)  # The two ranks swap their payloads.
    assert losses[-1] < 0.75 * losses[0]
    assert before / after >= 3.7
    assert "The first run can take" in output
    assert re.search(r"fbgemm::Float.*ToFused8Bit", output)
    assert re.match(r"step time: \d+ ms", output.splitlines()[-1])


@pytest.mark.usefixtures("shared_graphs")
@pytest.mark.parametrize("form", ["--shard", "--keep"])
def test_the_demo_learns_sharded_and_gives_each_ranks_memory(capfd, form):
    on_ranks(demo, 2, form, "--passes", "default")
    output = capfd.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < 0.75 * losses[0]
    assert re.findall(r"rank (\d): peak memory [1-9][\d,]* MiB", output) == ["0", "1"]


@cpu_only
@pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="no TorchRec for this torch")
def test_torchrec_trains_to_the_same_losses(tmp_path):
    script = ROOT / "tests/samples/torchrec_dlrm.py"
    plain = torchrun(2, script, TORCHDYNAMO_DISABLE=1)
    hooked = torchrun(2, "-m", "disthooks", "run", "--dump", tmp_path, script)
    expected, losses = (
        json.loads(re.search("losses (.*)", run.stdout)[1]) for run in (plain, hooked)
    )
    assert losses == pytest.approx(expected, abs=2e-5)
    report = python("-m", "disthooks", "report", tmp_path).stdout
    assert re.search(
        r"Rewritten:\n(  .*\n)*  .*all_to_all float32.*comm_ops.py:\d+ +same_host", report
    )
