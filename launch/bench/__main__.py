"""Times each workload against its floor: the same compiled step without its communication."""

import argparse
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from bench import link, results, teams


@dataclass(frozen=True)
class Row:
    title: str
    workload: str
    ranks: int = 2
    mbits: int = 0  # If set, the ranks are on two hosts, with a link of this speed.
    codec: str | None = None
    width: int | None = None  # in place of the workload's own
    profiled: bool = False  # The row also gives the time that `report` says was blocked.
    rounds: int = 1  # times the usual number, to resolve a small difference
    module: str = "library"  # Its `cases` are what the ranks run.
    teams: tuple[str, ...] = ("stock", "library")  # The first gives the values that all must match.


def _job_only(*fields: Any, **named: Any) -> Row:
    """A row with no stock baseline to time."""
    return replace(Row(*fields, **named), teams=("library",))


ROWS = {
    "step": Row("A whole step", "whole_step"),
    "step-slow": Row("A whole step, 1 Gbit/s, int4", "whole_step", mbits=1000, codec="int4"),
    "ddp": Row("A DDP script", "stock_ddp"),
    "ddp-slow": Row("A DDP script, 1 Gbit/s", "stock_ddp", mbits=1000, codec="int8"),
    "fsdp": Row("An FSDP2 script", "stock_fsdp"),
    "fsdp-slow": Row("An FSDP2 script, 1 Gbit/s", "stock_fsdp", mbits=1000, codec="int8"),
    "decode": Row("Tensor-parallel decode", "decode"),
    "decode-slow": Row("Decode, 1 Gbit/s, exact", "decode", mbits=1000),
    "prefill": Row("Prefill", "prefill"),
    "prefill-slow": Row("Prefill, 1 Gbit/s, exact", "prefill", mbits=1000),
    "tp": Row("Tensor-parallel training", "tensor_training"),
    "tp-slow": Row("Tensor-parallel training, 1 Gbit/s, exact", "tensor_training", mbits=1000),
    "dp": Row("Data parallel", "data_parallel"),
    "dp-wide": Row("Data parallel, width 640", "data_parallel", width=640),
    "dp-slow": Row("Data parallel, 1 Gbit/s", "data_parallel", mbits=1000, codec="int8"),
    "dp-slow-int4": Row("Data parallel, 1 Gbit/s, int4", "data_parallel", mbits=1000, codec="int4"),
    "llama": Row("Llama, data parallel", "llama"),
    "sharded": Row("Sharded data parallel", "sharded"),
    "sharded-slow": Row("Sharded data parallel, 1 Gbit/s", "sharded", mbits=1000, codec="int8"),
    **{f"memory-{n}": _job_only(f"Peak memory, {n} ranks", "memory", n) for n in (2, 4)},
    "experts": Row("Experts", "experts"),
    "experts-slow": Row("Experts, 1 Gbit/s", "experts", mbits=1000, codec="int8"),
    "busy-experts": Row("Experts, 4,096 tokens", "busy_experts"),
    "busy-experts-slow": Row("Experts, 4,096 tokens, 1 Gbit/s, exact", "busy_experts", mbits=1000),
    "recommender": Row("Recommender", "recommender"),
    "recommender-slow": Row("Recommender, 1 Gbit/s", "recommender", mbits=1000, codec="int8"),
    "decode-4": Row("Decode, 4 ranks", "decode", ranks=4),
    "dp-4": Row("Data parallel, 4 ranks", "data_parallel", ranks=4),
    "dp-hosts": Row("Data parallel, 2 x 2, 1 Gbit/s", "data_parallel", 4, 1000, "int8"),
    "dp-hosts-exact": Row("Data parallel, 2 x 2, 1 Gbit/s, exact", "data_parallel", 4, 1000),
    "auto": _job_only("codec=auto, one host", "codecs"),
    "auto-100m": _job_only("codec=auto, 2 x 2, 100 Mbit/s", "codecs", 4, 100),
    "auto-1g": _job_only("codec=auto, 2 x 2, 1 Gbit/s", "codecs", 4, 1000),
    "auto-10g": _job_only("codec=auto, 2 x 2, 10 Gbit/s", "codecs", 4, 10_000),
    **{
        f"bytes-{n}": _job_only(f"Bytes, {n} ranks a host", "bytes", 2 * n, 1000) for n in (2, 3, 4)
    },
    "watch-decode": _job_only("The cost of watching, decode", "watched_decode", rounds=10),
    "watch-decode-slow": _job_only(
        "The cost of watching, decode, 1 Gbit/s", "watched_decode", 2, 1000, rounds=10
    ),
    "watch-dp": _job_only("The cost of watching, data parallel", "watched_training", rounds=5),
    "blocked-plain": Row("Blocked time, 1 Gbit/s, no passes", "plain", mbits=1000, profiled=True),
    "blocked": Row("Blocked time, 1 Gbit/s, default", "default", mbits=1000, profiled=True),
    "none": _job_only("No collectives", "no_collectives"),
    "all-reduce": Row(
        "All-reduce alone", "all_reduce", module="all_reduce", teams=("MPICH", "library")
    ),
    "deepspeed": Row(
        "All-reduce alone, beside DeepSpeed's",
        "deepspeed",
        module="all_reduce",
        teams=("DeepSpeed", "library", "run"),
    ),
    "gloo-left": Row("Unchanged scripts", "gloo_left", module="scripts", teams=("stock", "run")),
    "decode-eager": Row(
        "Uncompiled decode", "eager_decode", rounds=2, module="scripts", teams=("stock", "run")
    ),
    "watch-call": Row(
        "The cost of watching a call that Gloo carries",
        "watched_calls",
        module="scripts",
        teams=("stock", "run --no-attach"),
    ),
}


def run_row(row: Row, rounds: int, width: int | None, cuda: bool, data: dict[str, Any]) -> None:
    """Prints the row's tables, and adds its figures to `data`."""
    with tempfile.TemporaryDirectory() as folder:
        env = {"DISTHOOKS_PROFILE": folder if row.profiled else "", "BENCH_SCRATCH": folder}
        env |= {} if cuda else {"CUDA_VISIBLE_DEVICES": ""}
        if row.workload == "memory":  # Otherwise malloc keeps what tensors have freed.
            env["MALLOC_MMAP_THRESHOLD_"] = "65536"
        else:  # Otherwise chance decides which processes pay for page faults in each step.
            env |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 31)}
        job = asdict(row) | {"width": width, "scratch": folder, "environment": env}
        cases = teams.measure(row.teams, job, row.mbits, rounds * row.rounds)
        _show(row, cases, data)
        if row.profiled:
            ours = cases[""]["library"]
            data[row.title] = results.blocked_beside_measured(ours, _blocked_seconds(folder))
            print(f"  {data[row.title]}")


def _show(row: Row, cases: teams.Cases, data: dict[str, Any]) -> None:
    print(f"\n{row.title}")
    if row.module == "all_reduce":
        data[row.title] = results.summarize_sizes(cases)
        print(results.columns(data[row.title]))
    elif row.workload == "gloo_left":
        data[row.title] = results.summarize_scripts(cases)
        print(results.columns(data[row.title]))
    elif row.workload == "watched_calls":
        data[row.title] = results.summarize_watching(cases)
        print("\n\n".join(map(results.columns, data[row.title].values())))
    elif row.workload in ("bytes", "memory"):
        data[row.title] = cases[""]["library"].facts[0]
        table = results.bytes_table if row.workload == "bytes" else results.memory_table
        print(table(data[row.title]))
    else:
        for name, case in cases.items():
            title = f"{row.title}, {name}" if name else row.title
            data["rows"][title] = results.summarize(case)
            print(f"\n{title}\n" if name else "", results.table(data["rows"][title]), sep="")


def _blocked_seconds(profile: str) -> float:
    report = subprocess.check_output(
        [sys.executable, "-m", "disthooks", "report", profile], text=True
    )
    return float(re.findall(r"([\d,.]+) ms in a step", report)[0].replace(",", "")) / 1e3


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
        if row.ranks == 2 and not row.mbits and row.module == "library"
    ]
    args.out.mkdir(parents=True, exist_ok=True)
    data: dict[str, Any] = {"machine": f"{platform.machine()}, {os.cpu_count()} cores", "rows": {}}
    for row in (ROWS[name] for name in args.rows or (on_gpus if args.cuda else ROWS)):
        if "DeepSpeed" in row.teams and not importlib.util.find_spec("deepspeed"):
            print(f"\n{row.title}: NOT RUN, DeepSpeed is not installed: pip install deepspeed")
            continue
        try:
            run_row(row, args.rounds, args.width or row.width, args.cuda, data)
        except link.NoLink as reason:
            print(f"\n{row.title}: NOT RUN, {reason}")
        sys.stdout.flush()
        (args.out / "results.json").write_text(json.dumps(data, indent=1))
    results.chart(data["rows"], args.out / "chart.svg")
    print(f"\nThe figures and the chart are in {args.out}")


if __name__ == "__main__":
    main()
