"""What a rank is asked to time, and the check that all teams compute the same values."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

Step = Callable[[], list[Tensor]]  # returns what must be equal between the variants


class Case(NamedTuple):
    title: str
    steps: Mapping[str, Callable[[], object]]  # by variant
    facts: Any = None  # figures other than times


def values(step: Step) -> Tensor:
    """Runs a step, and returns this rank's part of its results as one tensor."""
    parts = (each.to_local() if isinstance(each, DTensor) else each for each in step())
    return torch.cat([part.detach().flatten() for part in parts])


def reference(scratch: str, title: str, own: Tensor) -> Tensor:
    """The values of the row's first team, which prepares each case before the others do."""
    path = Path(scratch, f"{title}, rank {dist.get_rank()}.pt")
    if not path.exists():
        torch.save(own, path)
    exact: Tensor = torch.load(path)
    return exact


def checked_error(variant: str, found: Tensor, exact: Tensor, most: float = 1e-4) -> float:
    error = float((found - exact).norm() / exact.norm())
    if not error <= most:
        raise SystemExit(f"{variant} computes other values: relative error {error:.2g}")
    return error
