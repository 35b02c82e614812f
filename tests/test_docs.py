"""Runs the manual's examples: each `# file:` block is written, and each `$` command is run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, cpu_only, environment, free_port


@cpu_only
@pytest.mark.parametrize("page", ["getting-started.md", "sharding.md", "writing-a-pass.md"])
def test_examples(page, tmp_path):
    blocks = re.findall(r"```(python|console)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    assert len(blocks) > 1
    env = environment(PET_MASTER_PORT=free_port(), PYTHONDONTWRITEBYTECODE=1)
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    for language, text in blocks:
        if language == "python":
            (tmp_path / re.match(r"# file: (\S+)", text)[1]).write_text(text)
            continue
        for session in re.split(r"^\$ ", text, flags=re.M)[1:]:
            command, *expected = session.splitlines()
            result = subprocess.run(
                command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True
            )
            output = result.stdout + result.stderr
            assert bool(result.returncode) == command.endswith("# fails"), output
            for line in expected:
                assert line in output


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\(([^):#]+)(?:#([^)]*))?\)", page.read_text()):
            path = page.parent / target
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                assert anchor in [title.lower().replace(" ", "-") for title in titles], (
                    page,
                    anchor,
                )
