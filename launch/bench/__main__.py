"""Times each workload against its floor: the same compiled step without its communication."""

import argparse
import contextlib
import json
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench import link, results


class Row(NamedTuple):
    title: str
    workload: str
    ranks: int = 2
    mbits: int = 0  # If set, the ranks are on two hosts, with a link of this speed.
    codec: str | None = None
    width: int | None = None  # in place of the workload's own
    profiled: bool = False  # The row also gives the time that `report` says was blocked.
    rounds: int = 1  # times the usual number, to resolve a small difference


ROWS = {
    "ddp": Row("A DDP script", "stock_ddp"),
    "ddp-slow": Row("A DDP script, 1 Gbit/s", "stock_ddp", mbits=1000, codec="int8"),
    "fsdp": Row("An FSDP2 script", "stock_fsdp"),
    "fsdp-slow": Row("An FSDP2 script, 1 Gbit/s", "stock_fsdp", mbits=1000, codec="int8"),
    "decode": Row("Tensor-parallel decode", "decode"),
    "decode-slow": Row("Decode, 1 Gbit/s, exact", "decode", mbits=1000),
    "prefill-slow": Row("Prefill, 1 Gbit/s, exact", "prefill", mbits=1000),
    "dp": Row("Data parallel", "data_parallel"),
    "dp-wide": Row("Data parallel, width 640", "data_parallel", width=640),
    "dp-slow": Row("Data parallel, 1 Gbit/s", "data_parallel", mbits=1000, codec="int8"),
    "dp-slow-int4": Row("Data parallel, 1 Gbit/s, int4", "data_parallel", mbits=1000, codec="int4"),
    "llama": Row("Llama, data parallel", "llama"),
    "sharded": Row("Sharded data parallel", "sharded"),
    "sharded-slow": Row("Sharded data parallel, 1 Gbit/s", "sharded", mbits=1000, codec="int8"),
    **{f"memory-{n}": Row(f"Peak memory, {n} ranks", "memory", n) for n in (2, 4)},
    "experts": Row("Experts", "experts"),
    "experts-slow": Row("Experts, 1 Gbit/s", "experts", mbits=1000, codec="int8"),
    "recommender": Row("Recommender", "recommender"),
    "recommender-slow": Row("Recommender, 1 Gbit/s", "recommender", mbits=1000, codec="int8"),
    "decode-4": Row("Decode, 4 ranks", "decode", ranks=4),
    "dp-4": Row("Data parallel, 4 ranks", "data_parallel", ranks=4),
    "dp-hosts": Row("Data parallel, 2 x 2, 1 Gbit/s", "data_parallel", 4, 1000, "int8"),
    "dp-hosts-exact": Row("Data parallel, 2 x 2, 1 Gbit/s, exact", "data_parallel", 4, 1000),
    "auto": Row("codec=auto, one host", "codecs"),
    "auto-100m": Row("codec=auto, 2 x 2, 100 Mbit/s", "codecs", 4, 100),
    "auto-1g": Row("codec=auto, 2 x 2, 1 Gbit/s", "codecs", 4, 1000),
    "auto-10g": Row("codec=auto, 2 x 2, 10 Gbit/s", "codecs", 4, 10_000),
    **{f"bytes-{n}": Row(f"Bytes, {n} ranks a host", "bytes", 2 * n, 1000) for n in (2, 3, 4)},
    "watch-decode": Row("The cost of watching, decode", "watched_decode", rounds=10),
    "watch-decode-slow": Row(
        "The cost of watching, decode, 1 Gbit/s", "watched_decode", 2, 1000, rounds=10
    ),
    "watch-dp": Row("The cost of watching, data parallel", "watched_training", rounds=5),
    "blocked-plain": Row("Blocked time, 1 Gbit/s, no passes", "plain", mbits=1000, profiled=True),
    "blocked": Row("Blocked time, 1 Gbit/s, default", "default", mbits=1000, profiled=True),
    "none": Row("No collectives", "no_collectives"),
    "all-reduce": Row("All-reduce alone", "all_reduce"),
}


def run_row(row: Row, rounds: int, width: int | None, cuda: bool) -> Any:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        output = Path(folder, "result.json")
        job = {"workload": row.workload, "width": width, "output": str(output)}
        job |= {"codec": row.codec, "rounds": rounds * row.rounds}
        command = [sys.executable, "-m", "bench.rank", json.dumps(job)]
        # Batch scheduling stops Gloo's threads from preempting each other, and is Gloo at its best.
        batch = ["chrt", "-b", "0"] if shutil.which("chrt") else []
        env = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
        env |= {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(_free_port()),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        env |= {} if cuda else {"CUDA_VISIBLE_DEVICES": ""}
        env |= {"DISTHOOKS_PROFILE": folder if row.profiled else "", "BENCH_SCRATCH": folder}
        if row.workload == "memory":  # Otherwise malloc keeps what tensors have freed.
            env["MALLOC_MMAP_THRESHOLD_"] = "65536"
        prefixes: list[list[str]] = [[]] * row.ranks
        if row.mbits:
            hosts = stack.enter_context(link.slow_link(row.mbits))
            prefixes = [hosts[2 * rank // row.ranks] for rank in range(row.ranks)]
            env |= {"MASTER_ADDR": link.ADDRESSES[0], "GLOO_SOCKET_IFNAME": link.INTERFACE}
        if row.workload == "all_reduce":
            mpiexec = str(Path(sys.executable).with_name("mpiexec"))
            launcher = [mpiexec, "-launcher", "fork", "-hosts", "localhost", "-n", str(row.ranks)]
            _run_all([([*batch, *launcher, *command], env)])
        else:
            places = [
                {"RANK": str(r), "LOCAL_RANK": str(r), "WORLD_SIZE": str(row.ranks)}
                for r in range(row.ranks)
            ]
            _run_all(
                [
                    ([*prefix, *batch, *command], env | at)
                    for prefix, at in zip(prefixes, places, strict=True)
                ]
            )
        measured = json.loads(output.read_text())
        return measured | {"blocked": _blocked_seconds(folder)} if row.profiled else measured


def _blocked_seconds(profile: str) -> float:
    report = subprocess.check_output(
        [sys.executable, "-m", "disthooks", "report", profile], text=True
    )
    return float(re.findall(r"([\d,.]+) ms in a step", report)[0].replace(",", "")) / 1e3


def _run_all(commands: Sequence[tuple[list[str], dict[str, str]]]) -> None:
    with tempfile.TemporaryFile("w+") as log:
        processes = [
            subprocess.Popen(command, env=env, stdout=log, stderr=log) for command, env in commands
        ]
        try:
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(1)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        if any(codes):
            log.seek(0)
            raise SystemExit(f"a rank failed:\n{log.read()[-6000:]}")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; default: all"
    )
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--width", type=int, help="in place of each workload's own")
    parser.add_argument("--cuda", action="store_true", help="on GPUs, with NCCL: one for each rank")
    parser.add_argument("--out", type=Path, default=Path("bench-results"))
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)!r}")
    on_gpus = [
        name
        for name, row in ROWS.items()
        if row.ranks == 2 and not row.mbits and name != "all-reduce"
    ]
    args.out.mkdir(parents=True, exist_ok=True)
    data: dict[str, Any] = {"machine": f"{platform.machine()}, {os.cpu_count()} cores", "rows": {}}
    for row in (ROWS[name] for name in args.rows or (on_gpus if args.cuda else ROWS)):
        try:
            measured = run_row(row, args.rounds, args.width or row.width, args.cuda)
        except link.NoLink as reason:
            print(f"\n{row.title}: NOT RUN, {reason}", flush=True)
            continue
        if row.workload == "all_reduce":
            data["all_reduce"] = results.summarize_sizes(measured)
            print(f"\n{row.title}\n{results.sizes_table(data['all_reduce'])}", flush=True)
        elif row.workload == "bytes":
            data[row.title] = measured
            print(f"\n{row.title}\n{results.bytes_table(measured)}", flush=True)
        elif row.workload == "memory":
            data[row.title] = measured
            print(f"\n{row.title}\n{results.memory_table(measured)}", flush=True)
        else:
            data["rows"][row.title] = results.summarize(measured)
            print(f"\n{row.title}\n{results.table(data['rows'][row.title])}", flush=True)
        if row.profiled:
            data[row.title] = results.blocked_beside_measured(measured)
            print(f"  {data[row.title]}", flush=True)
        (args.out / "results.json").write_text(json.dumps(data, indent=1))
    results.chart(data["rows"], args.out / "chart.svg")
    print(f"\nThe figures and the chart are in {args.out}")


if __name__ == "__main__":
    main()
