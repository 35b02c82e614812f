"""Proof on one GPU: `python -m pytest tests/gpu`. Nothing here skips."""

import pytest

from tests.helpers import what_gpu_tests_lack


@pytest.fixture(autouse=True)
def all_is_there():
    if lacking := what_gpu_tests_lack():
        pytest.fail(lacking, pytrace=False)
