"""A new torch can move its private modules, so few files may name them."""

import ast
import re

import pytest

from tests.helpers import ROOT, python


def dotted_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_few_files_name_torchs_private_modules():
    private = re.compile(r"torch(\.[a-z]\w*)*\._[a-zA-Z]")
    found = {
        path.relative_to(ROOT).as_posix()
        for package in ("comms", "disthooks")
        for path in (ROOT / package).rglob("*.py")
        if any(map(private.match, dotted_names(path.read_bytes())))
    }
    assert found == {
        "comms/compat/__init__.py",
        "comms/compat/autograd.py",
        "comms/compat/c10d.py",
        "disthooks/compat/private.py",
        "disthooks/compat/private_inductor.py",
    }


@pytest.mark.slow
def test_data_parallel_alone_does_not_load_inductors_lowering():
    code = "import disthooks.parallel.wrap, sys; print('torch._inductor.lowering' in sys.modules)"
    assert python("-c", code).stdout == "False\n"
