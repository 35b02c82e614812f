import logging
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import comms
from comms import fbgemm
from comms.job import devices
from comms.job.launcher import Placement, first_host, read_placement
from tests.helpers import cpu_only, free_port, python

TORCHRUN = {
    "RANK": "3",
    "WORLD_SIZE": "4",
    "LOCAL_RANK": "1",
    "MASTER_ADDR": "a",
    "MASTER_PORT": "5",
}
SRUN = {
    "SLURM_PROCID": "5",
    "SLURM_NTASKS": "8",
    "SLURM_LOCALID": "1",
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
}


def test_placement():
    assert read_placement({}) == Placement()
    assert read_placement(TORCHRUN) == read_placement(SRUN | TORCHRUN) == Placement(3, 4, 1, "a", 5)
    assert read_placement(SRUN) == Placement(5, 8, 1, "gpu07", 20114)
    sbatch = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "ENVIRONMENT": "BATCH", "MASTER_ADDR": "a"}
    assert read_placement(sbatch) == Placement()


def test_srun_with_a_world_size_and_no_rank():
    exported = {"WORLD_SIZE": "8", "MASTER_ADDR": "a", "MASTER_PORT": "5"}
    assert read_placement(SRUN | exported) == Placement(5, 8, 1, "a", 5)
    assert read_placement(SRUN | {"WORLD_SIZE": "8"}) == read_placement(SRUN)
    assert read_placement({"SLURM_PROCID": "5"} | exported) == Placement(5, 8, None, "a", 5)


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("n[3,5-7],m", "n3"), ("r[1-2]n[01-04]", "r1n01")]
)
def test_first_host(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.parametrize(
    ("env", "text"),
    [
        ({"RANK": "0"}, "has RANK but not WORLD_SIZE, MASTER_ADDR, MASTER_PORT"),
        (TORCHRUN | {"RANK": "4"}, "RANK=4 is not below WORLD_SIZE=4"),
        (TORCHRUN | {"MASTER_PORT": "http"}, "MASTER_PORT must be a whole number"),
        (SRUN | {"WORLD_SIZE": "64"}, "WORLD_SIZE=64, but SLURM_NTASKS=8"),
        (
            {"SLURM_PROCID": "0", "ENVIRONMENT": "BATCH", "WORLD_SIZE": "8", "MASTER_ADDR": "a"},
            "has WORLD_SIZE, MASTER_ADDR but not RANK",
        ),
    ],
)
def test_a_bad_environment(env, text):
    with pytest.raises(RuntimeError, match=text):
        read_placement(env)


def test_a_world_of_one():
    with comms.init_comms(timeout=timedelta(seconds=5)) as world:
        assert (world.rank, world.size, world.local_rank) == (0, 1, 0)
        assert world.mesh.mesh_dim_names == ("dp",)
        assert comms.all_reduce(torch.ones(2, device=world.device)).tolist() == [1, 1]
        with pytest.raises(ValueError, match=r"no group 'tp'; it has \['dp'\]"):
            world.group("tp")
    world.close()
    assert not dist.is_initialized()


@cpu_only
@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"mesh": {"dp": -1, "tp": 2}}, "needs a multiple of 2 ranks, but the world has 1"),
        ({"mesh": {"dp": -1, "tp": -1}}, "only one size"),
        ({"mesh": {"dp": 0}}, "must be a name and a size"),
        ({"mesh": [2, 2]}, "must map names to sizes"),
        ({"backend": "nccl"}, "nccl"),
        ({"backend": "smoke"}, "has no backend 'smoke'"),
        ({"timeout": 0}, "timeout must be positive"),
    ],
)
def test_bad_arguments_leave_nothing_behind(arguments, text):
    with pytest.raises(ValueError, match=text):
        comms.init_comms(**arguments)
    assert not dist.is_initialized()


def test_rank_zero_never_comes(monkeypatch):
    for name, value in (
        TORCHRUN | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(comms.PeerError, match="rank 0 never joined"):
        comms.init_comms(backend="gloo", timeout=0.3)


def test_importing_comms_loads_neither_the_compiler_nor_fbgemm():
    heavy = "{'disthooks', 'torch._inductor', 'fbgemm_gpu'}"
    assert python("-c", f"import comms, sys; print({heavy} & set(sys.modules))").stdout == "set()\n"


@pytest.mark.parametrize("failure", ["raise OSError('undefined symbol')", "import absent_module"])
def test_a_bad_fbgemm_gives_the_install_command(failure, tmp_path, monkeypatch):
    (tmp_path / "broken_fbgemm.py").write_text(f"import logging\nlogging.basicConfig()\n{failure}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(torch, "__version__", "2.12.1+cpu")
    with pytest.raises(ImportError, match=r"pip install fbgemm-gpu(-cpu)?==1\.7\.0"):
        fbgemm._load("broken_fbgemm", "any")
    assert not logging.root.handlers
    assert "broken_fbgemm" not in sys.modules


@pytest.mark.parametrize(
    ("adopting", "bound", "current", "index", "warns"),
    [
        (False, None, 0, 2, False),
        (True, 3, 0, 3, False),
        (True, None, 1, 1, False),
        (True, None, 0, 0, True),
    ],
)
def test_the_gpu_of_local_rank_2(adopting, bound, current, index, warns, caplog):
    answers = {"is_available": True, "device_count": 4, "is_initialized": True, "set_device": None}
    cuda = {name: mock.Mock(return_value=answer) for name, answer in answers.items()}
    group = mock.Mock(**{"WORLD.bound_device_id": bound and torch.device("cuda", bound)})
    with (
        mock.patch.multiple(torch.cuda, current_device=lambda: current, **cuda),
        mock.patch.object(torch.distributed, "group", group),
    ):
        assert devices.select("nccl", 2, adopting) == torch.device("cuda", index)
    cuda["set_device"].assert_called_once_with(index)
    assert ("set_device before init_comms" in caplog.text) == warns


@pytest.mark.parametrize("backend", ["xccl", "cpu:gloo,xpu:xccl"])
def test_xccl_selects_its_own_kind_of_gpu(backend):
    answers = {"is_available": True, "device_count": 4, "set_device": None}
    xpu = {name: mock.Mock(return_value=answer) for name, answer in answers.items()}
    with mock.patch.multiple(torch.xpu, **xpu):
        assert devices.select(backend, 2, adopting=False) == torch.device("xpu", 2)
    xpu["set_device"].assert_called_once_with(2)
