"""Parses the arguments, and runs a command. Only `replay` and `doctor` import torch."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from disthooks.cli.report import report_on
from disthooks.dump.diff import conclusion
from disthooks.dump.layout import printable_lines, printable_output
from disthooks.dump.reader import open_dump
from disthooks.errors import BadInput


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return int(options.command(options))
    except BadInput as error:
        print(printable_lines(f"disthooks: {error}"), file=sys.stderr)
        return 2


class _ShowVersions(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from disthooks.cli.versions import summary

        _show(summary())
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="disthooks",
        description="Communication-aware passes for torch.compile.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--version", action=_ShowVersions, nargs=0, help="show our version, torch's and FBGEMM's"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: object, summary: str, more: str = "") -> argparse.ArgumentParser:
        name = function.__name__.lstrip("_")  # type: ignore[attr-defined]
        sub = commands.add_parser(
            name, help=summary, description=f"{summary.capitalize()}. {more}", allow_abbrev=False
        )
        sub.set_defaults(command=function)
        return sub

    run = command(
        _run,
        "run a script with hooks",
        "They reach all that it compiles, its DDP and FSDP2 models, and the ranks that it starts.",
    )
    run.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module's name")
    run.add_argument("--no-attach", action="store_true", help="leave DDP and FSDP2 models alone")
    run.add_argument(
        "--passes", default="default", metavar="TEXT", help="the pipeline (default: default)"
    )
    run.add_argument("--dump", metavar="DIR", help="write each graph after each pass to DIR")
    run.add_argument("--profile", metavar="DIR", help="record each collective's time in DIR")
    run.add_argument(
        "script", nargs=argparse.PARSER, metavar="SCRIPT", help="the script, then its own arguments"
    )

    report = command(_report, "show where a run's time went, and what each pass did")
    report.add_argument(
        "--html", type=Path, metavar="FILE", help="also write one self-contained page"
    )
    report.add_argument(
        "--trace", type=Path, metavar="FILE", help="also write a timeline for Perfetto"
    )
    diff = command(
        _diff, "find where ranks diverge", "Exits 0 if they agree, 1 if not, 2 on bad input."
    )
    replay = command(
        _replay,
        "run passes again on dumped graphs, in one process",
        "Without --passes, this imports the hooks that the dump names, and so runs their code: "
        "do that only with a dump that you trust.",
    )
    replay.add_argument("--passes", metavar="TEXT", help="a pipeline in place of the recorded one")
    replay.add_argument(
        "--dump", type=Path, metavar="OUT", help="keep the result, for report and diff"
    )
    replay.add_argument(
        "--print", action="store_true", help="print each graph when a pass changes it"
    )
    for each in (report, diff, replay):
        each.add_argument("dir", type=Path, metavar="DIR", help="a folder of dumps or profiles")
        each.add_argument("--run", metavar="NAME", help="a run other than the latest")
    command(_doctor, "check this installation", "Under torchrun, it also tries each transport.")
    return parser


def _run(options: argparse.Namespace) -> NoReturn:
    from disthooks.cli.run import run

    if options.profile:  # The ranks that the script starts inherit it, in whatever folder.
        os.environ["DISTHOOKS_PROFILE"] = os.path.abspath(options.profile)
    run(options.script, options.module, options.passes, options.dump, not options.no_attach)


def _show(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # As under `| head`. The command still finishes, with its own status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@printable_output()
def _report(options: argparse.Namespace) -> int:
    for text in report_on(options.dir, options.run, options.html, options.trace):
        _show(text)
    return 0


@printable_output()
def _diff(options: argparse.Namespace) -> int:
    finding, text = conclusion(open_dump(options.dir, options.run))
    _show(text)
    return finding


@printable_output()
def _replay(options: argparse.Namespace) -> int:
    from disthooks.cli.replay import replay

    return replay(options.dir, options.run, options.passes, options.dump, options.print)


def _doctor(options: argparse.Namespace) -> int:
    from disthooks.cli.doctor import examine

    return examine()
