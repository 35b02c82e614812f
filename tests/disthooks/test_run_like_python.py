"""`disthooks run script.py` beside `python script.py`, at the start and at the end."""

import importlib.metadata
import signal
import subprocess
import sys
import zipapp

import pytest
import torch

from tests.helpers import environment, python

pytestmark = pytest.mark.slow
RUN = ("-m", "disthooks", "run")

LOOK = """
import os, signal, sys, threading
loaded = sorted(sys.modules.keys() - {"sitecustomize", "atexit"})
print(sys.argv, sys.orig_argv[1:], sys.path, sys.flags, sys.warnoptions, sys._xoptions, loaded)
print(__name__, globals().get("__file__"), __package__, __spec__ and __spec__.name, dir())
print(sys.modules["__main__"].__dict__ is globals(), sys.stdout.write_through, sys.stdin.read())
print([str(signal.getsignal(each)) for each in signal.Signals], threading.active_count())
print(sorted(os.listdir("/proc/self/fd")))
print({k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "DISTHOOKS_RUN")})
"""


def outcome(folder, *arguments, stdin="typed", **variables):
    """The exit status, the output, and the lines of stderr that are not ours."""
    env = {k: v for k, v in environment(TMPDIR=folder, **variables).items() if v}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=env, input=stdin, capture_output=True, text=True)
    errors = [line for line in done.stderr.splitlines() if "the hooks never ran" not in line]
    assert not list(folder.glob("disthooks*"))
    return done.returncode, done.stdout, errors


def beside_python(folder, *command, flags=(), **options):
    stock = outcome(folder, *flags, *command, **options)
    assert outcome(folder, *flags, *RUN, *command, **options) == stock
    return stock


@pytest.fixture
def project(tmp_path):
    (tmp_path / "package").mkdir()
    for name in ("job.py", "package/__main__.py", "package/train.py"):
        (tmp_path / name).write_text(LOOK)
    zipapp.create_archive(tmp_path / "package", tmp_path / "job.zip")
    (tmp_path / "package/__init__.py").write_text("import sys; print(sys.argv)")
    (tmp_path / "link.py").symlink_to("package/train.py")
    return tmp_path


@pytest.mark.parametrize(
    "target", ["job.py", "link.py", "package", "job.zip", "-m package", "-m package.train"]
)
def test_the_start_is_the_same(target, project):
    arguments = ["-m", "--passes", "--", "-h", "--version", "--=", "", "a b"]
    status, output, _ = beside_python(project, *target.split(), *arguments)
    assert status == 0
    assert "typed" in output


def test_the_script_may_come_from_stdin_or_be_missing(project):
    assert beside_python(project, "-", "argument", stdin=LOOK)[0] == 0
    assert beside_python(project, "-m", "package.absent")[0] == 1


def test_pythons_own_options_and_locale_are_kept(project):
    flags = ["-u", "-O", "-W", "error", "-X", "faulthandler", "--check-hash-based-pycs", "never"]
    assert "optimize=1" in beside_python(project, "job.py", flags=flags)[1]
    assert "utf8_mode=1" in beside_python(project, "job.py", LANG="", LC_ALL="", LC_CTYPE="")[1]
    code = "import sys; print(sys.flags.optimize, sys.flags.no_user_site, sys.warnoptions)"
    joined = outcome(project, "-OO", "-sWonce", "-um", *RUN[1:], "-", stdin=code)
    assert joined == (0, "2 1 ['once']\n", [])


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", 0),
        ("sys.exit('a message')", 1),
        ("1 / 0", 1),
        ("def (", 1),
        ("os._exit(9)", 9),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
        ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
        ("signal.signal(15, lambda *_: sys.exit(3)); signal.raise_signal(15)", 3),
    ],
)
def test_the_end_is_the_same(ending, status, tmp_path):
    (tmp_path / "job.py").write_text(
        "import atexit, os, pickle, signal, sys, threading\n"
        "signal.signal(2, signal.default_int_handler)  # A background job inherits 'ignore'.\n"
        "class Config: pass\n"
        "def save(when): print(when, pickle.dumps(Config()), sys.argv)\n"
        "atexit.register(save, 'at exit')\n"
        "threading.Thread(target=lambda: (threading.main_thread().join(), save('later'))).start()\n"
        "log = open(os.dup(1), 'w'); log.write('never closed')\n"
        f"{ending}\n"
    )
    for command in (["job.py"], ["-m", "job"]):
        found, output, _ = beside_python(tmp_path, *command)
        assert found == status
        assert status or all(words in output for words in ("at exit", "later", "never closed"))


SETS_VARIABLES = """
import os, sys
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "2"
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(torch.get_num_threads(), "torch._dynamo" in sys.modules)
os.environ["TORCHINDUCTOR_EMULATE_PRECISION_CASTS"] = "1"
torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
print(torch._inductor.config.emulate_precision_casts, "torch._inductor.lowering" in sys.modules)
print(sys.path)
"""


def test_torch_loads_no_earlier_than_the_script_asks_for_it(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/job.py").write_text(SETS_VARIABLES)
    status, output, _ = beside_python(tmp_path, "folder/job.py")
    assert (status, output.splitlines()[1]) == (0, "True False")


def test_version():
    line = python("-m", "disthooks", "--version").stdout
    assert line.startswith(f"disthooks {importlib.metadata.version('disthooks')} (")
    assert f"torch {torch.__version__.partition('+')[0]}" in line
    assert "fbgemm" in line.lower()
