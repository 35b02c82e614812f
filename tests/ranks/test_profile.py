"""Each cause is planted in a job on real ranks, and the report must name it."""

import json
import os
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.nn.parallel import DistributedDataParallel

import comms
import disthooks
from comms.job import state
from disthooks.cli import main
from disthooks.dump.profile.answer import Answer
from disthooks.dump.profile.codec_errors import codec_errors
from disthooks.dump.profile.reader import FILE, open_profile
from disthooks.dump.records import find_runs
from tests.attached import Net, attach, batch
from tests.helpers import (
    as_under_run,
    cache_hits,
    cpu_only,
    needs_fbgemm,
    on_ranks,
    outcomes,
    torchrun,
)

pytestmark = cpu_only


def _profiled(folder, job, *args):
    os.environ["DISTHOOKS_PROFILE"] = folder
    result = job(*args)
    state.close(None)
    return result


def answer_in(folder):
    return Answer(open_profile(*max(find_runs(folder, FILE).items())))


def profiled(folder, ranks, job, *args):
    results = on_ranks(_profiled, ranks, str(folder), job, *args)
    return answer_in(folder), results


def train(model, steps, before=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        before(step)
        model(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()


def model_in(style, passes="default"):
    model = Net()
    if style == "graph":
        return disthooks.HookRegistry(passes).compile(disthooks.data_parallel(model))
    if style == "ddp":
        return attach(DistributedDataParallel(model), passes)
    for block in model.blocks:
        fully_shard(block)
    return attach(fully_shard(model), passes)


def _one_is_late(style):
    train(model_in(style), 12, lambda step: time.sleep(0.2 * (dist.get_rank() == 1)))


@pytest.mark.parametrize("style,ranks", [("graph", 3), ("ddp", "aab"), ("fsdp", "abc")])
def test_a_late_rank_is_named_with_its_delay(tmp_path, style, ranks, capsys):
    answer, _ = profiled(tmp_path, ranks, _one_is_late, style)
    assert list(answer.late) == [1] and 120e3 < answer.late[1] < 280e3
    assert answer.costs[1].steps >= 9
    assert all(sum(c.late for c in answer.costs[r].places.values()) > 120e3 for r in (0, 2))
    assert any("embed.weight" in place.names for place in answer.places)
    assert main(["report", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert "Rank 1 keeps the others waiting" in out and "Look on rank 1 for" in out


def _late_across_groups():
    """Rank 0 waits for rank 1, which is late only because it waits for rank 2."""
    rank, x = dist.get_rank(), torch.ones(8)
    groups = [dist.new_group(members) for members in ([1, 2], [0, 1])]
    for _ in range(15):
        time.sleep(0.1 * (rank == 2))
        for group in (g for g in groups if isinstance(g, dist.ProcessGroup)):
            comms.all_reduce(x, group=group)


def test_a_rank_that_waits_on_another_group_is_not_blamed(tmp_path):
    answer, _ = profiled(tmp_path, 3, _late_across_groups)
    assert list(answer.late) == [2] and 60e3 < answer.late[2] < 140e3


class _Subclass(dist.ProcessGroup):
    """It overrides nothing, so its calls come back to the base class."""


def _own_calls():
    rank, x = dist.get_rank(), torch.ones(6)
    after_a_break = torch.compile(lambda x: (dist.barrier(), x + 1), backend="eager")

    def before(step):
        time.sleep(0.1 * (rank == 1))
        dist.barrier()
        dist.all_reduce(total := x.clone())
        dist.reduce_scatter_tensor(part := torch.empty(2), total)
        dist.all_gather_into_tensor(total, part)
        dist.all_to_all_single(x.clone(), total)
        dist.gather(part, [part.clone() for _ in range(3)] if rank == 0 else None)
        dist.scatter(part, [part.clone() for _ in range(3)] if rank == 0 else None)
        dist.broadcast_object_list([step])
        dist.all_reduce(total, async_op=True).wait()
        assert total.tolist() == [27] * 6
        after_a_break(x)
        if step == 5:  # as a checkpoint does
            background = threading.Thread(target=dist.reduce, args=(total, 0))
            background.start()
            background.join()

    train(model_in("ddp"), 12, before)
    with pytest.raises(RuntimeError, match="No backend type"):
        _Subclass(0, 1).allreduce([x], dist.AllreduceOptions())
    return before.__code__.co_firstlineno + 2


def test_the_collectives_of_the_script_are_timed(tmp_path):
    answer, (line, *_) = profiled(tmp_path, 3, _own_calls)
    assert list(answer.late) == [1]
    assert next(iter(answer.places)).where == f"test_profile.py:{line}"
    own = [place.kind for place in answer.places if place.source.startswith("test_profile.py")]
    kinds = "barrier all_reduce reduce_scatter all_gather all_to_all gather scatter broadcast"
    assert set(own) == set(kinds.split()) and own.count("all_reduce") == 3  # DDP's too


def _waits_in(way, route):
    if route:
        as_under_run()
    state.current()
    mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    rank, x, model = dist.get_rank(), torch.ones(4), DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(8):
        time.sleep(0.1 * rank)
        if way == "recv":
            dist.send(x, 0) if rank else dist.recv(x, 1)
        elif way == "DTensor":
            DTensor.from_local(x, mesh, [Partial()]).full_tensor() + 1
        elif way == "DDP":
            model(batch(step)).backward()
        elif way == "thread":
            (thread := threading.Thread(target=dist.all_reduce, args=(x,))).start()
            thread.join()
            dist.barrier()
        elif way == "hidden":
            work = dist.all_reduce(x, async_op=True)
            time.sleep(0.15 * (1 - rank))
            work.wait()
            time.sleep(0.05 * rank)
        else:
            dist.all_reduce(x, async_op=True).get_future().wait()
        optimizer.step()


@pytest.mark.parametrize("route", [False, True])
@pytest.mark.parametrize("way", ["recv", "DTensor", "DDP"])
def test_a_wait_is_seen_whoever_issues_the_call(tmp_path, way, route):
    answer, _ = profiled(tmp_path, 2, _waits_in, way, route)
    assert list(answer.late) == [1] and not answer.unseen
    place = next(iter(answer.places))
    assert place.group_name == "tp" and place.source.startswith("test_profile.py:")
    assert place.source.endswith("in DTensor") == (way == "DTensor")


def test_time_behind_other_work_is_not_lost(tmp_path):
    answer, _ = profiled(tmp_path, 2, _waits_in, "hidden", True)
    assert answer.costs[0].blocked < 0.3 * answer.costs[0].step_time


def test_a_wait_that_cannot_be_seen_gets_no_verdict(tmp_path):
    text = profiled(tmp_path, 2, _waits_in, "future", False)[0].text()
    assert "cannot tell whether a rank keeps" in text and "keeps the others waiting," not in text
    assert re.search(r"Not seen, .*: the wait for all_reduce \(test_profile.py:\d+\)", text)


def test_a_wait_for_another_thread_gets_no_verdict(tmp_path):
    text = profiled(tmp_path, 2, _waits_in, "thread", True)[0].text()
    assert "cannot tell whether a rank keeps" in text and "other threads" in text


def _late_in_turn():
    for step in range(30):
        time.sleep(0.05 * (step % 3 == dist.get_rank()))
        comms.all_reduce(torch.ones(8))


def test_ranks_that_are_late_in_turn_do_not_look_like_a_slow_wire(tmp_path):
    answer, _ = profiled(tmp_path, 3, _late_in_turn)
    assert answer.mean.late > 3 * answer.mean.wire
    assert not answer.late and "late in turn" in answer.text()


def _most_are_late():
    train(model_in("ddp"), 12, lambda step: time.sleep(0.1 * (dist.get_rank() > 0)))


def test_a_rank_that_waits_for_all_the_others_is_named(tmp_path):
    text = profiled(tmp_path, 3, _most_are_late)[0].text()
    assert "All the others keep rank 0 waiting" in text and "in turn" not in text


def _one_is_later_still():
    train(model_in("ddp"), 12, lambda step: time.sleep((0, 0.3, 0.4)[dist.get_rank()]))


def test_a_short_delay_does_not_hide_a_long_wait(tmp_path):
    answer, _ = profiled(tmp_path, 3, _one_is_later_still)
    assert list(answer.early) == [0] and list(answer.late) == [2]
    assert re.search(r"All the others keep rank 0 waiting.*\nRank 2 keeps the", answer.text())


def _fits_a_probe_once():
    def before(step):
        if step == 10 and dist.get_rank() == 0:
            probe = torch.optim.SGD([torch.zeros(1)], 0.1)
            for _ in range(100):
                probe.step()
                time.sleep(0.02)

    train(model_in("ddp"), 20, before)


def test_an_optimizer_of_one_rank_is_a_pause_and_makes_no_steps(tmp_path):
    answer, _ = profiled(tmp_path, 2, _fits_a_probe_once)
    assert [own.steps for own in answer.costs.values()] == [18, 18]
    assert [each >> 32 for each in answer.profile.ranks[0]["warm_up"]["numbers"]] == [0, 1]
    assert "Pauses, as for a checkpoint" in answer.text()


def _trains_and_then_infers():
    train(model := model_in("fsdp"), 4)
    with torch.no_grad():
        for step in range(80):
            time.sleep(0.03 * dist.get_rank())
            model(batch(step))


def test_steps_go_on_after_the_last_one_of_an_optimizer(tmp_path):
    answer, _ = profiled(tmp_path, 2, _trains_and_then_infers)
    assert list(answer.late) == [1] and answer.costs[0].steps > 30


def _side_by_side():
    mine, _ = dist.new_subgroups(2)
    for _ in range(40):
        comms.all_reduce(torch.ones(1 << 20), group=mine)


def test_groups_side_by_side_do_not_add_up(tmp_path):
    answer, _ = profiled(tmp_path, "abab", _side_by_side)
    assert "and 1 more" in answer.text() and "each rank sends 4 MiB" in answer.text()


def _large_and_small():
    large, small = torch.ones(4 << 20), torch.ones(4)
    for _ in range(8):
        comms.all_reduce(small)
        comms.all_reduce(large)
    return _large_and_small.__code__.co_firstlineno + 4, state.current().traffic().sent


@pytest.mark.parametrize("ranks", ["abc", "aab"])
def test_the_link_is_named_with_the_line_and_the_bytes(tmp_path, ranks):
    answer, results = profiled(tmp_path, ranks, _large_and_small)
    place, cost = next(iter(answer.places.items()))
    assert place.source == f"test_profile.py:{results[0][0]}" and cost.calls == 1
    for rank, (_, sent) in enumerate(results):
        counted = sum(each.sent for each in answer.costs[rank].places.values())
        assert counted == pytest.approx(sent / 8, rel=1e-3)
    assert re.search(rf"link between hosts blocks all_reduce \({place.source}.*int8", answer.text())


def _needed_at_once(passes):
    def step(x, w):
        hidden = functional.all_reduce(w * 2, "sum", dist.group.WORLD)
        work = (x @ x).tanh() @ x
        bare = functional.all_reduce(work.repeat(4, 1), "max", dist.group.WORLD)
        return hidden.sum() + bare.sum()

    compiled = disthooks.HookRegistry(passes).compile(step)
    for _ in range(10):
        compiled(torch.ones(768, 768), torch.ones(1 << 16))
    return step.__code__.co_firstlineno + 3


@pytest.mark.parametrize(
    "passes,remedy",
    [("default", "Add chunk"), ("default,chunk", "independent work"), ("", "Add overlap")],
)
def test_a_collective_that_nothing_overlaps_is_named(tmp_path, passes, remedy):
    answer, (line, *_) = profiled(tmp_path, "abc", _needed_at_once, passes)
    (advice,) = [each for each in answer.advice() if each.startswith("Nothing overlaps")]
    assert f"(test_profile.py:{line})" in advice and remedy in advice
    assert passes == "" or "more" not in advice


def _compiles_alone():
    """Rank 2 compiles something of its own in the middle of the run."""
    model = model_in("ddp")

    def before(step):
        if step == 6 and dist.get_rank() == 2:
            torch.compile(lambda x: x + 1, backend=lambda g, _: time.sleep(3) or g)(torch.ones(2))

    train(model, 14, before)


def test_a_step_in_which_any_rank_compiles_is_left_out(tmp_path):
    answer, _ = profiled(tmp_path, 3, _compiles_alone)
    assert [own.steps for own in answer.costs.values()] == [10] * 3  # DDP warms up in two
    assert answer.profile.ranks[2]["warm_up"]["compile_us"] > 3e6
    assert all(own.blocked * own.steps < 2.5e6 for own in answer.costs.values())


def _gradients(folder):
    os.environ["DISTHOOKS_PROFILE"] = folder
    train(model := model_in("graph", "default,compress"), 4)
    return cache_hits(), [each.tolist() for each in model.parameters()]


@needs_fbgemm
def test_profiling_uses_the_compile_cache_and_changes_no_value(tmp_path):
    plain, recorded = (on_ranks(_gradients, 2, folder)[0] for folder in ("", str(tmp_path)))
    assert recorded[0] == 1 and recorded[1] == plain[1]
    assert answer_in(tmp_path).mean.codec > 0


def _spiky_gradient(style):
    """Large values that are in no one row or column dwarf the others, which int4 rounds to zero."""
    model = model_in(style, "default,compress:codec=int4:min_kb=0:exclude=norm")
    weight = next(p for name, p in model.named_parameters() if name.endswith("1.up.weight"))
    rows, columns = (torch.arange(size) for size in weight.shape)
    spiky = 1 + 15 * ((rows[:, None] + columns) % 16 == 0).float()
    if style != "fsdp":
        weight.register_hook(lambda gradient: spiky * 1e-3)
    train(model, 6)


@needs_fbgemm
@pytest.mark.parametrize("style", ["graph", "ddp", "fsdp"])
def test_a_codec_reports_its_error_by_parameter(tmp_path, style):
    answer, _ = profiled(tmp_path, "ab", _spiky_gradient, style)
    rows = codec_errors(answer.profile)
    errors = {name: [float(text[:-1]) for text in figures] for *figures, _, name in rows}
    assert errors.keys() == {n for n, _ in Net().named_parameters() if "norm" not in n}
    assert "int8" not in "".join(each for each in answer.advice() if "all_gather" not in each)
    adam_error, bias, l2_error = errors["blocks.0.up.weight"]
    assert 5 < adam_error < 30 and abs(bias) < 2 and 5 < l2_error < 30
    if style != "fsdp":  # 15 ones are lost beside each 16
        lost = [100 * (15 / 16) ** 0.5, -100 * 15 / 16, 100 * (15 / 271) ** 0.5]
        assert errors["blocks.1.up.weight"] == pytest.approx(lost, abs=1)
        assert re.search(r"Adam error +bias.*\n.*blocks.1.up.weight", answer.text())


def _killed(folder):
    os.environ["DISTHOOKS_PROFILE"] = folder
    for step in range(200):
        time.sleep(0.02)
        comms.all_reduce(torch.ones(8))
        if step == 150:
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_job_leaves_a_record(tmp_path):
    outcomes(_killed, 3, str(tmp_path))
    answer = answer_in(tmp_path)
    assert len(answer.costs) == 3 and "had not ended" in answer.text()


def _unchecked():
    train(attach(DistributedDataParallel(Net()), check_ranks=False), 6)


def test_ranks_that_are_not_checked_are_profiled(tmp_path):
    answer, _ = profiled(tmp_path, 2, _unchecked)
    assert [place.kind for place in answer.places] == ["all_reduce"]


SCRIPT = """
import os, torch, torch.distributed as dist, torch.distributed._functional_collectives as fc
dist.init_process_group("gloo")
os.chdir("/")
step = torch.compile(lambda x: fc.all_reduce(x + 1, "sum", dist.group.WORLD) * 2)
for _ in range(8):
    step(torch.ones(9))
dist.destroy_process_group()
"""


def test_run_profiles_a_script_beside_its_dump(tmp_path, capsys):
    (tmp_path / "job.py").write_text(SCRIPT)
    torchrun(
        2, "-m", "disthooks", "run", "--profile", "out", "--dump", "out", "job.py", cwd=tmp_path
    )
    trace = tmp_path / "trace.json"
    assert main(["report", str(tmp_path / "out"), "--trace", str(trace)]) == 0
    out = capsys.readouterr().out
    assert out.index("Communication blocked") < out.index("job.py:5") < out.index("compile time")
    spans = [e for e in json.loads(trace.read_text())["traceEvents"] if "all_reduce" in e["name"]]
    assert len(spans) == 16


def _unwritable(folder):
    os.environ["DISTHOOKS_PROFILE"] = folder
    total = comms.all_reduce(torch.ones(1)).item()
    state.close(None)
    return total


def test_a_folder_that_cannot_be_written_does_not_stop_the_job(tmp_path):
    (tmp_path / "file").touch()
    assert on_ranks(_unwritable, 2, str(tmp_path / "file/below")) == [2, 2]
