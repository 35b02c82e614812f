"""Starts a row's teams of ranks, and has them take turns.

disthooks times every collective of a process that has a job. So each baseline runs in a team
without one, and the other teams sleep while a sample is taken. `rank.py` is the other end.
"""

import contextlib
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from bench import link

_SAMPLE_SECONDS = 0.05


@dataclass
class Measured:
    """One team's figures for one case. A sample is the slowest rank's time for one step."""

    facts: list[Any]  # each rank's
    seconds: dict[str, list[float]] = field(default_factory=dict)  # by variant, one for each round
    cpu_seconds: dict[str, list[float]] = field(default_factory=dict)  # of the calling thread


Cases = dict[str, dict[str, Measured]]  # by the case's title, and then by the team's name


class Team:
    """The processes of one default group. A name that starts with `run` is their command."""

    def __init__(
        self, stack: contextlib.ExitStack, job: dict[str, Any], hosts: Sequence[list[str]]
    ) -> None:
        self.name = job["team"]
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        address = os.path.join(job["scratch"], self.name)
        self._server = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        self._processes = []
        for command, place in _commands(job | {"address": address}, hosts):
            process = subprocess.Popen(command, env=place, stdout=self._log, stderr=self._log)
            self._processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        self._ranks = []
        for _ in range(job["ranks"]):
            self._await(self._server)
            self._ranks.append(stack.enter_context(Connection(self._server.accept()[0].detach())))

    def ask(self, request: tuple[str, int] | None) -> list[Any]:
        """Each rank's answer to a variant and its repeats, or to None, which ends the case."""
        for rank in self._ranks:
            rank.send(request)
        answers = []
        for rank in self._ranks:
            self._await(rank)
            try:
                answers.append(rank.recv())
            except EOFError:
                self.join()
                raise
        return answers

    def sample(self, variant: str, repeats: int) -> tuple[float, float]:
        seconds, cpu_seconds = zip(*self.ask((variant, repeats)), strict=True)
        return max(seconds), max(cpu_seconds)

    def join(self) -> None:
        while self._is_running():
            time.sleep(0.1)

    def _await(self, source: Connection | socket.socket) -> None:
        while not wait([source], 1):
            self._is_running()

    def _is_running(self) -> bool:
        """Ends the benchmark if a process has failed."""
        codes = [process.poll() for process in self._processes]
        if any(codes):
            self._log.seek(0)
            raise SystemExit(f"a rank of {self.name!r} failed:\n{self._log.read()[-6000:]}")
        return None in codes


def measure(names: Sequence[str], job: dict[str, Any], mbits: int, rounds: int) -> Cases:
    """Each round times every variant of every team, in a new order."""
    cases: Cases = {}
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(link.slow_link(mbits)) if mbits else []
        teams = [Team(stack, job | {"team": name}, hosts) for name in names]
        while (begun := [team.ask(None) for team in teams])[0][0]:
            case = cases[begun[0][0]["title"]] = {}
            turns = []
            for team, ranks in zip(teams, begun, strict=True):
                case[team.name] = Measured([rank["facts"] for rank in ranks])
                for variant in ranks[0]["variants"]:
                    repeats = max(2, int(_SAMPLE_SECONDS / team.sample(variant, 3)[0]))
                    turns.append((team, variant, repeats))
            for number in range(rounds):
                for team, variant, repeats in random.Random(number).sample(turns, len(turns)):
                    seconds, cpu_seconds = team.sample(variant, repeats)
                    case[team.name].seconds.setdefault(variant, []).append(seconds)
                    case[team.name].cpu_seconds.setdefault(variant, []).append(cpu_seconds)
        for team in teams:
            team.join()
    return cases


def _commands(
    job: dict[str, Any], hosts: Sequence[list[str]]
) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The command and the environment of each of a team's processes."""
    ranks, programs = job["ranks"], Path(sys.executable).parent
    hooks = ["-m", "disthooks", *job["team"].split()] if job["team"].startswith("run") else []
    command = [sys.executable, *hooks, "-m", "bench.rank", json.dumps(job)]
    # Batch scheduling stops Gloo's threads from preempting each other, and is Gloo at its best.
    batch = ["chrt", "-b", "0"] if shutil.which("chrt") else []
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    env = {
        **os.environ,
        **job["environment"],
        "OMP_NUM_THREADS": "1",
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",  # DeepSpeed builds with ninja.
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "MASTER_ADDR": link.ADDRESSES[0] if hosts else "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
        "GLOO_SOCKET_IFNAME": link.INTERFACE if hosts else "lo",
        "WORLD_SIZE": str(ranks),
    }
    if job["team"] == "MPICH":
        launcher = [str(programs / "mpiexec"), "-launcher", "fork", "-hosts", "localhost"]
        yield [*batch, *launcher, "-n", str(ranks), *command], env
        return
    for rank in range(ranks):
        host = hosts[2 * rank // ranks] if hosts else []
        yield [*host, *batch, *command], env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
