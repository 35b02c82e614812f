"""The package as a user gets it: no extra, in a new environment, outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from tests.helpers import ROOT, cpu_only, environment, free_port

OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
SCRIPT = """
import importlib.util, sys, torch, comms, disthooks
from comms.dispatch.communicator import communicator_for

assert disthooks.__file__.startswith(sys.prefix) and not importlib.util.find_spec("fbgemm_gpu")
world = disthooks.init_comms()
model = disthooks.data_parallel(torch.nn.Linear(2, 2, bias=False))
before, x = model.weight.detach().clone(), torch.full((1, 2), 1.0 + 2 * world.rank)
torch.compile(lambda x: model(x))(x).backward(torch.ones(1, 2))
torch.optim.SGD(model.parameters(), lr=1).step()
assert torch.allclose(model.weight, before - world.size)
assert communicator_for("0", "cpu").links.shared_memory
"""


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(source):
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, source, "--wheel-dir", source)
    (built,) = source.glob("*.whl")
    names = set(zipfile.ZipFile(built).namelist())
    assert {"comms/py.typed", "disthooks/py.typed", "disthooks/dump/page.css"} <= names
    assert any(name.endswith("LICENSE") for name in names)
    assert not any(name.startswith(("launch", "tests")) for name in names)
    return built


def git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add everything"]):
        call(*git, *arguments)
    return f"git+{source.as_uri()}"


def new_environment(folder):
    """It borrows torch from this one, to spare a download, but neither FBGEMM nor disthooks."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(word in entry.name for word in ("disthooks", "comms", "fbgemm")):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin"


def install(form, folder):
    source, bin = folder / "source", new_environment(folder / "env")
    for name in ("comms", "disthooks", "launch", "tests"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    call(bin / "python", "-m", "pip", "install", "--no-compile", *OFFLINE, form(source))
    shutil.rmtree(source)
    return bin


def installed_files(bin):
    packages = next(bin.parent.glob("lib/*/site-packages"))
    paths = (path for name in ("comms", "disthooks") for path in (packages / name).rglob("*.*"))
    return {path.relative_to(packages): path.read_bytes() for path in paths}


@cpu_only
def test_install_and_train(tmp_path):
    bin, from_git = (install(form, tmp_path / form.__name__) for form in (wheel, git_url))
    assert installed_files(bin) == installed_files(from_git)
    (tmp_path / "job.py").write_text(SCRIPT)
    options = {"cwd": tmp_path, "env": environment(PET_MASTER_PORT=free_port())}
    del options["env"]["PYTHONPATH"]
    torchrun = [bin / "python", "-m", "torch.distributed.run", "--nproc-per-node", 2, "--no-python"]
    call(*torchrun, bin / "disthooks", "run", "--dump", "dump", "job.py", **options)
    report = call(from_git / "disthooks", "report", "dump", **options)
    assert "2 graphs, pipeline 'default'" in report
