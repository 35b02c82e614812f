"""`disthooks report`: a run's profile and its dump, whichever of them it has."""

import json
from collections.abc import Iterator
from pathlib import Path

from disthooks.dump import page, report
from disthooks.dump.layout import printable_lines
from disthooks.dump.profile import picture
from disthooks.dump.profile.answer import Answer
from disthooks.dump.profile.reader import FILE, open_profile
from disthooks.dump.profile.trace import trace_of
from disthooks.dump.reader import GRAPHS, Dump, open_dump
from disthooks.dump.records import choose_run, find_runs
from disthooks.errors import BadInput


def report_on(root: Path, run: str | None, html: Path | None, trace: Path | None) -> Iterator[str]:
    """Yields what to print."""
    run, answer, dump = _open(root, run)
    if trace and not answer:
        raise BadInput(f"--trace needs a profile, and run {run} has none. {_how_to_profile(root)}")
    sizes = [each.world_size for each in (answer and answer.profile, dump) if each]
    title = report.title(run, max(sizes))
    parts = (title, answer and answer.text(), dump and report.render_report(dump))
    yield "\n\n".join(part for part in parts if part)
    if html:
        sections = (answer and picture.render(answer), dump and page.render_dump(dump))
        yield _write(html, page.render_page(title, [each for each in sections if each]))
    if trace and answer:
        yield _write(trace, json.dumps(trace_of(answer.profile)))


def _open(root: Path, run: str | None) -> tuple[str, Answer | None, Dump | None]:
    """The run's name, its profile and its dump. Either of those two may be missing or damaged."""
    profiles, dumps = find_runs(root, FILE), find_runs(root, GRAPHS)
    if not (profiles or dumps):
        raise BadInput(
            f"{root} holds no dump and no profile. Make a dump with DISTHOOKS_DUMP={root}. "
            + _how_to_profile(root)
        )
    run, notes = choose_run(root, {*profiles, *dumps}, run)
    profile, dump = open_profile(run, profiles.get(run, {})), None
    try:
        dump = open_dump(root, run) if run in dumps else None
    except BadInput as error:
        if not profile.ranks:
            raise
        notes.append(str(error))
    if profile.ranks:
        profile.notes += notes
        return run, Answer(profile), dump
    if not dump:
        raise BadInput("\n".join([f"no profile in {root} can be read", *profile.notes]))
    dump.notes[:0] = [*notes, *profile.notes]
    return run, None, dump


def _how_to_profile(root: Path) -> str:
    return f"With DISTHOOKS_PROFILE={root}, a job that uses disthooks leaves a profile"


def _write(path: Path, text: str) -> str:
    try:
        path.write_text(printable_lines(text), encoding="utf-8")
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from error
    return f"\nWrote {path}"
