"""Imported by the fork server, so that no rank pays for imports or for the compiler's first use."""

import contextlib
import functools
import gc
import inspect
import sys

import pytest  # noqa: F401
import torch
import torch._inductor.fx_passes.bucketing
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp
import torch.distributed.optim
import torch.distributed.pipelining
import torch.distributed.run
import torch.distributed.tensor.experimental
import torch.distributed.tensor.parallel
from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

import disthooks.parallel.wrap  # noqa: F401
import tests.helpers  # noqa: F401
from comms.codecs import CODECS, choice
from tests import kernels


def compile_a_training_step():
    """With symbolic sizes and attention, for which Inductor loads more rules."""

    def loss(x, weight):
        x = (x @ weight).relu()
        return ((x @ x.mT).softmax(-1) @ x).sum()

    weight = torch.ones(4, 4, requires_grad=True)
    with torch._inductor.config.patch(fx_graph_cache=False):
        torch.compile(loss, dynamic=True)(torch.ones(2, 3, 4), weight).backward()
    torch._inductor.codecache.torch_key()
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


def check_the_codecs():
    """Each process tries a codec's kernels before their first use."""
    choice._choose = functools.cache(choice._choose)
    for codec in CODECS.values():
        with contextlib.suppress(ImportError):  # no FBGEMM
            choice._choose(codec, torch.device("cpu"), torch.float32)


sys.dont_write_bytecode = False  # as in conftest.py; the server inherits the flag -B
kernels.install()
# Dynamo would tokenize each file that it traces, to name the classes in its debug log.
torch._dynamo.symbolic_convert.get_funcname = lambda filename, line: None
# It would flush the processor's caches after each frame, to time that frame's guards.
torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
if not torch.cuda.device_count():  # A process that has touched CUDA cannot fork.
    check_the_codecs()
# With a CUDA build, tracing starts autograd's threads even without a GPU. No fork survives those.
if not torch.backends.cuda.is_built():
    compile_a_training_step()
inspect.getmodule(inspect.currentframe())  # This indexes the files of all modules.

# Collecting would walk, and so copy, the whole heap in every rank. Tracing also triggers it often.
gc.freeze()
gc.set_threshold(100_000)
