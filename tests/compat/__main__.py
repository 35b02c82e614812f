"""Compares eager, stock torch.compile and the three forms of data_parallel, on two ranks."""

import argparse
import os
import sys

# Each rank has one core. These are read when torch is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

from disthooks.testing import ranks
from tests.compat.architectures import ARCHITECTURES
from tests.compat.table import report

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.compat", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"all by default: {', '.join(ARCHITECTURES)}")
    names = list(dict.fromkeys(parser.parse_args().names or ARCHITECTURES))
    if unknown := [name for name in names if name not in ARCHITECTURES]:
        parser.error(f"there is no {unknown[0]!r}; choose from {', '.join(ARCHITECTURES)}")
    ranks._PRELOAD += ["tests.compat.compare", "transformers.modeling_utils"]
    sys.exit(report(names))
