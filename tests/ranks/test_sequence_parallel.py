"""`sequence_parallel` on real ranks, against the whole model or against eager."""

import pytest

from tests import tensor_parallel
from tests.helpers import on_ranks

ALONE = "default,sequence_parallel"
BOTH = f"{ALONE},chunk:min_kb=0:pieces=2"


@pytest.mark.parametrize("passes", [ALONE, BOTH])
@pytest.mark.parametrize("model", [tensor_parallel.blocks, tensor_parallel.llama])
def test_models(model, passes):
    record, *_ = on_ranks(model, 3, passes)
    print(dict(record.counts), record.reasons["sequence_parallel"], record.reasons["chunk"])
