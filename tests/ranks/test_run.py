"""`disthooks run` on scripts that know nothing of it, however they start their ranks."""

import json
import os
import re
import sys

import pytest

from tests.helpers import ROOT, cpu_only, free_port, python, torchrun

pytestmark = cpu_only
RUN = ("-m", "disthooks", "run")

TRAINING = """
import json, os, pickle, subprocess, sys, threading
import torch, torch.distributed as dist
from torch import nn
from torch.distributed import init_process_group
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

def report(**what):
    os.write(1, f"{json.dumps(what)}\\n".encode())

def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))

def train(name, model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        with torch.profiler.profile() as profile:
            loss = model(torch.ones(8) * (1 + dist.get_rank())).square().mean()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    # Gloo's own event ends on another thread, and the profiler of torch 2.11 can miss it.
    seen = {e.name.split(":")[0] for e in profile.events()}
    carriers = seen & {"comms"} or seen & {"c10d"}
    if dist.get_rank() == 1:
        report(name=name, loss=round(loss.item(), 6), by=" ".join(carriers))
    return model

def rank_main(rank):
    init_process_group("gloo", rank=rank, world_size=2)
    train("DDP", DDP(net()))
    dist.barrier()
"""


def script(folder, body, name="job.py"):
    (path := folder / name).write_text(TRAINING + body)
    return path


def reports(result):
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


def said(result):
    return re.findall(r"disthooks: (.*)", result.stderr)


def address():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}


STYLES = """
init_process_group("gloo")
model = train("DDP", DDP(net()))
train("unpickled", pickle.loads(pickle.dumps(model)))
model.register_comm_hook(None, allreduce_hook)
train("a late hook", model)
model = DDP(net())
model.register_comm_hook(None, allreduce_hook)
train("a hook", model)
model = net()
fully_shard(model[0])
train("FSDP2", fully_shard(model))
dist.destroy_process_group()
"""


def test_ddp_and_fsdp2_are_attached_unless_told_not_to(tmp_path):
    job = script(tmp_path, STYLES)
    ours, alone = torchrun(2, *RUN, job), torchrun(2, *RUN, "--no-attach", job)
    assert [each["by"] for each in reports(alone)] == ["c10d"] * 5
    assert [each["by"] for each in reports(ours)] == ["comms"] * 5
    losses = [[each["loss"] for each in reports(run)] for run in (ours, alone)]
    assert losses[0] == pytest.approx(losses[1], abs=2e-6)
    assert [line.split(":")[0] for line in said(ours)] == [
        "attached to DDP(Sequential)",
        "DDP's gradients go to the script's own hook from now on, allreduce_hook",
        "left DDP(Sequential) alone",
        "attached to FSDP2(Sequential)",
    ]
    assert said(alone) == ["the hooks never ran: the script compiled nothing with Inductor"]


STARTS = {
    "spawn": "torch.multiprocessing.spawn(rank_main, nprocs=2)",
    "fork": "torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method='fork')",
    # As Lightning does: the first process is rank 0, and runs its own script again.
    "again": "child = 'CHILD' in os.environ; os.environ['CHILD'] = '1'\n"
    "    other = child or subprocess.Popen([sys.executable, sys.argv[0]])\n"
    "    rank_main(int(child)); child or other.wait()",
}


@pytest.mark.parametrize("start", STARTS)
def test_ranks_that_the_script_starts_are_hooked(start, tmp_path):
    job = script(tmp_path, f"if __name__ == '__main__':\n    {STARTS[start]}")
    result = python(*RUN, "--passes", "default,compress:codec=bf16:min_kb=0", job, **address())
    assert [each["by"] for each in reports(result)] == ["comms"]
    (line,) = said(result)
    assert "its gradients travel as bf16" in line


def test_a_launcher_may_be_the_command(tmp_path):
    job = script(tmp_path, "rank_main(int(os.environ['RANK']))")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    arguments = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    result = python(*RUN, "torchrun", *arguments, job, PATH=path)
    assert [each["by"] for each in reports(result)] == ["comms"]
    assert len(said(result)) == 1


UNHOOKED = """
if "CHILD" in os.environ:
    rank_main(1)
else:
    bare = {**os.environ, "CHILD": "1", "DISTHOOKS_RUN": ""}
    other = subprocess.Popen([sys.executable, sys.argv[0]], env=bare)
    try:
        rank_main(0)
    finally:
        other.kill()
"""


def test_a_rank_without_hooks_is_named_long_before_the_timeout(tmp_path):
    result = python(*RUN, script(tmp_path, UNHOOKED), status=1, **address())
    assert "PeerError: rank 1 joined the job without hooks" in result.stderr


BYSTANDERS = """
class Loaded(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return sum(name.startswith(("disthooks", "comms")) for name in sys.modules)

if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(Loaded(), num_workers=1, multiprocessing_context="spawn")
    report(loaded=int(next(iter(loader))))
    code = "import gc, sys; print(gc.get_threshold()[0], 'torch' in sys.modules, sys.path)"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    report(output=child.stdout + child.stderr)
    thread = threading.Thread(target=lambda: torch.compile(lambda x: x @ x)(torch.ones(2, 2)))
    thread.start()
    thread.join()
"""


def test_other_threads_are_hooked_and_other_processes_are_not(tmp_path):
    (tmp_path / "mine.py").write_text("def hook(graph, ctx):\n    print('my hook ran')")
    result = python(*RUN, "--passes", "mine.hook", script(tmp_path, BYSTANDERS))
    worker, child = reports(result)
    assert worker == {"loaded": 0}
    assert child["output"].startswith("100000 False [")  # The tests' own sitecustomize ran too.
    assert "startup" not in child["output"]
    assert "my hook ran" in result.stdout
    assert not said(result)


COMPILES_FIRST = """
import sys, torch
from torch.fx.experimental.proxy_tensor import make_fx
x = torch.ones(2, 2)
if sys.argv[1] == "Inductor alone":
    import torch._inductor
    torch._inductor.compile(make_fx(lambda x: (x @ x,))(x), [x])
else:
    import disthooks
    disthooks.HookRegistry().compile(lambda x: x @ x)(x)
"""


@pytest.mark.parametrize(("how", "flag"), [("Inductor alone", "-E"), ("its own registry", "-u")])
def test_the_first_graph_is_hooked_however_it_is_compiled(how, flag, tmp_path):
    """Under -E, only the working folder leads to our packages."""
    (tmp_path / "mine.py").write_text("def hook(graph, ctx):\n    print('my hook ran')")
    (job := tmp_path / "job.py").write_text(COMPILES_FIRST)
    result = python(flag, *RUN, "--passes", "mine.hook", job, how, cwd=ROOT)
    assert result.stdout == "my hook ran\n"


def test_a_pass_that_fails_to_load_in_the_script_leaves_it_unhooked(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nassert 'BREAK' not in os.environ\ndef hook(graph, ctx): pass"
    )
    body = "os.environ['BREAK'] = '1'\nrank_main(int(os.environ['RANK']))"
    result = torchrun(2, *RUN, "--passes", "mine.hook", script(tmp_path, body))
    assert [each["by"] for each in reports(result)] == ["comms"]  # as plain collectives
    assert said(result) == ["this process goes on without hooks, after AssertionError()"] * 2


UNEVEN = """
import atexit, copy

class Model(nn.Linear):
    def forward(self, x):
        return super().forward(x).square().sum()

def step(model):
    model.zero_grad()
    model(torch.ones(4) * (1 + rank)).backward()

@atexit.register
def last_step():
    step(first)
    log.write(f"{first.module.weight.grad.sum():.4f}")
    if "comms" in sys.modules:
        log.write("" if sys.modules["comms"].job.state.latest is job else " in another job")
    log.close()
    dist.barrier()

init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
log = open(f"{sys.argv[1]}{rank}", "w")
pair = dist.new_group([0, 1])
if rank < 2:
    step(DDP(Model(4, 4), process_group=pair))
torch.manual_seed(0)
first, second, joining = (DDP(Model(4, 4)) for _ in range(3))
if rank == 0:
    with torch.no_grad():
        second(torch.ones(4))
        copy.deepcopy(second)(torch.ones(4))
shards = [fully_shard(Model(4, 4)) for _ in range(2)]
for model in (first, second, *shards):
    step(model)
    log.write(f"{next(model.parameters()).grad.sum().item():.4f} ")
optimizer = torch.optim.SGD(joining.parameters(), 0.01)
with joining.join():
    for _ in range(rank):
        step(joining)
        optimizer.step()
log.write(f"{joining.module.weight.sum():.4f} ")
job = "comms" in sys.modules and sys.modules["comms"].job.state.latest
"""


def test_ranks_that_differ_in_their_models_and_data_leave_stocks_files(tmp_path):
    job = script(tmp_path, UNEVEN)
    torchrun(3, job, tmp_path / "stock")
    assert len(said(torchrun(3, *RUN, job, tmp_path / "ours"))) == 2
    for rank in range(3):
        stock, ours = (
            [float(word) for word in (tmp_path / f"{name}{rank}").read_text().split()]
            for name in ("stock", "ours")
        )
        assert len(stock) == 6
        assert ours == pytest.approx(stock, abs=2e-4)


TWINS = """
init_process_group("gloo")
twins = [fully_shard(net()) for _ in range(2)]
twins[dist.get_rank()](torch.ones(8))
report(returned=True)
"""


def test_two_models_of_one_class_are_told_apart(tmp_path):
    result = torchrun(2, *RUN, script(tmp_path, TWINS), status=1)
    assert not reports(result)
    assert re.search(r"rank 1 .*\(FSDP2 model 2\).*\n.*runs another model", result.stderr)


def test_a_scripts_own_comms_module_is_not_run(tmp_path):
    (tmp_path / "comms.py").write_text("print('imported')")
    (script := tmp_path / "job.py").write_text(
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
    )
    result = python("-m", "disthooks", "run", script)
    assert not result.stdout and "hides the package comms" in result.stderr
