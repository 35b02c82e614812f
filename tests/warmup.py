"""Imported by the fork server, so that no rank pays for imports or for the compiler's first use."""

import gc

import pytest  # noqa: F401
import torch
from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

from tests import kernels

kernels.install()

if not torch.cuda.device_count():  # A process that has touched CUDA cannot fork.
    with torch._inductor.config.patch(fx_graph_cache=False):
        torch.compile(lambda x: x @ x.T)(torch.ones(2, 2))
    torch._inductor.codecache.torch_key()
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()

# Collecting would walk, and so copy, the whole heap in every rank. Tracing also triggers it often.
gc.freeze()
gc.set_threshold(100_000)
