"""Starts the processes of `run_ranks`, and collects what became of each."""

import contextlib
import faulthandler
import fcntl
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from comms import PeerError, compat
from comms.job import rendezvous, state
from disthooks.compat import COMPILER_MODULE

# Importing these takes seconds, so a fork server does it once for all ranks of all tests.
_PRELOAD = ["disthooks.registry", COMPILER_MODULE]
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_GRACE = 3.0  # seconds that the other ranks get to fail by themselves


@dataclass
class Outcome:
    result: Any = None
    error: BaseException | None = None
    when: float = 0.0


def launch(
    function: Callable[..., Any],
    size: int,
    args: Sequence[Any],
    timeout: float,
    grace: float = _GRACE,
) -> list[Outcome]:
    """A rank that had to be killed after another's failure has neither result nor error."""
    if size < 1:
        raise ValueError(f"world_size must be at least 1, not {size}")
    try:
        call = pickle.dumps((function, args))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"ranks need a module-level function and arguments that pickle: {error}"
        ) from error
    context = _context()
    # As under torchrun, the launcher hosts the store. The system picks its port.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    env |= {"WORLD_SIZE": str(size), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    env.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory(prefix="disthooks-ranks-") as name, _gpus_to_ourselves():
        files = [Path(name, str(rank)) for rank in range(size)]
        outputs = [_Descriptor(1), _Descriptor(2)]
        processes = [
            context.Process(
                target=_rank_main,
                args=(call, {**env, "RANK": str(r), "LOCAL_RANK": str(r)}, files[r], outputs),
            )
            for r in range(size)
        ]
        try:
            for process in processes:
                process.start()
            if not _join(processes, timeout, grace):
                raise TimeoutError(
                    f"ranks did not finish in {timeout:g} s\n{_stacks(processes, files)}"
                )
            return [_outcome(rank, processes[rank].exitcode, files[rank]) for rank in range(size)]
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join()


def _context() -> Any:
    """Starts processes that can use CUDA: forks of the fork server, or else new interpreters.

    Importing Inductor can ask whether there is a GPU. The server must put that question to NVML,
    because no fork of a process that has asked CUDA's driver can use CUDA.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOAD)
    before, os.environ[_ASK_NVML] = os.environ.get(_ASK_NVML), "1"
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        if before is None:
            del os.environ[_ASK_NVML]
        else:
            os.environ[_ASK_NVML] = before
    # PyTorch still asks the driver where NVML has no answer, as for a MIG device.
    if torch.cuda.device_count():
        (probe := context.Process(target=_exit_with_state_of_fork)).start()
        probe.join()
        if probe.exitcode:
            return multiprocessing.get_context("spawn")
    return context


def _exit_with_state_of_fork() -> None:
    raise SystemExit(int(compat.is_in_bad_fork()))


def first_failure(outcomes: Sequence[Outcome]) -> BaseException | None:
    """The cause, rather than a peer's complaint about it."""
    failed = [outcome for outcome in outcomes if outcome.error]
    failed.sort(key=lambda outcome: (isinstance(outcome.error, PeerError), outcome.when))
    return failed[0].error if failed else None


class _Descriptor:
    """Reaches a rank as its own copy, so that it prints where the test now does."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __reduce__(self) -> Any:
        return _redirect, (multiprocessing.reduction.DupFd(self._number), self._number)


def _redirect(copy: Any, number: int) -> None:
    os.dup2(copy.detach(), number)


@contextlib.contextmanager
def _gpus_to_ourselves() -> Iterator[None]:
    """Parallel test workers take turns on the GPUs."""
    if not torch.cuda.device_count():
        yield
        return
    with open(Path(tempfile.gettempdir(), f"disthooks-gpus-{os.getuid()}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _join(processes: Sequence[Any], timeout: float, grace: float) -> bool:
    deadline, failed = time.monotonic() + timeout, False
    while alive := [process.sentinel for process in processes if process.exitcode is None]:
        if not failed and any(process.exitcode for process in processes):
            deadline, failed = min(deadline, time.monotonic() + grace), True
        if not multiprocessing.connection.wait(alive, max(deadline - time.monotonic(), 0)):
            return failed
    return True


def _stacks(processes: Sequence[Any], files: Sequence[Path]) -> str:
    for process, file in zip(processes, files, strict=True):
        if process.exitcode is None and file.with_suffix(".stack").exists():
            os.kill(process.pid, signal.SIGUSR1)
    time.sleep(1)
    texts = []
    for rank, (process, file) in enumerate(zip(processes, files, strict=True)):
        stack = file.with_suffix(".stack")
        state = "has finished" if process.exitcode is not None else "is still starting"
        texts.append(f"--- rank {rank} ---\n{(stack.exists() and stack.read_text()) or state}")
    return "\n".join(texts)


def _outcome(rank: int, exitcode: int | None, file: Path) -> Outcome:
    if file.exists():
        outcome: Outcome = pickle.loads(file.read_bytes())
        if outcome.error or not exitcode:
            return outcome
    if exitcode is None:
        return Outcome()
    how = (
        f"was killed by {signal.Signals(-exitcode).name}"
        if exitcode < 0
        else f"exited with {exitcode}"
    )
    return Outcome(error=RuntimeError(f"rank {rank} {how}"))


def _rank_main(call: bytes, env: dict[str, str], file: Path, outputs: object) -> None:
    os.environ.clear()
    os.environ.update(env)
    stack = file.with_suffix(".stack").open("w")
    faulthandler.register(signal.SIGUSR1, stack)
    threading.Thread(target=_die_with_parent, name="run_ranks", daemon=True).start()
    rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    torch.set_num_threads(int(env.get("OMP_NUM_THREADS", 1)))
    error = None
    try:
        gpus = torch.cuda.device_count()
        if gpus:
            torch.cuda.set_device(rank % gpus)
        dist.init_process_group("cpu:gloo,cuda:nccl" if gpus >= size else "gloo")
        rendezvous.await_connections(compat.default_store(), size)
        function, args = pickle.loads(call)
        data = pickle.dumps(Outcome(function(*args)))
        if mismatch := state.close(None):  # in the last steps, where no later one raised it
            raise mismatch
    except BaseException as raised:
        error, data = raised, _pickled_failure(raised, rank)
    file.with_suffix(".partial").write_bytes(data)
    file.with_suffix(".partial").replace(file)
    state.close(error)
    if error:
        raise SystemExit(1)


def _pickled_failure(error: BaseException, rank: int) -> bytes:
    note = f"On rank {rank}:\n{''.join(traceback.format_exception(error))}"
    when = time.time()
    error.add_note(note)
    with contextlib.suppress(Exception):
        data = pickle.dumps(Outcome(error=error, when=when))
        if isinstance(pickle.loads(data).error, Exception):
            return data
    return pickle.dumps(
        Outcome(error=RuntimeError(f"{type(error).__name__}: {error}\n{note}"), when=when)
    )


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
