"""Imported by the fork server, so that no rank pays for the compiler's first use."""

import torch

if not torch.cuda.device_count():  # A process that has touched CUDA cannot fork.
    with torch._inductor.config.patch(fx_graph_cache=False):
        torch.compile(lambda x: x @ x.T)(torch.ones(2, 2))
    torch._inductor.codecache.torch_key()
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
