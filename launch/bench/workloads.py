"""Each workload gives a function for each variant, which makes its step.

`floor` has no communication. The variants that start a job have names that begin with `disthooks`.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from experts import ExpertLayer, make_expert
from models import Block
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import comms
import disthooks
from bench.case import Step

Variants = dict[str, Callable[[], Step]]
Models = dict[str, Callable[[], Any]]
# The variants of the tensor-parallel workloads, with the passes that each adds to `default`.
_CUTTING = {
    "disthooks": "",
    "disthooks, chunk": "chunk",
    "disthooks, sequence_parallel": "sequence_parallel",
    "disthooks, both": "sequence_parallel,chunk",
}


def _everyone() -> Any:
    return dist.group.WORLD


def registry(codec: str | None, *own_passes: Any) -> disthooks.HookRegistry:
    text = f"default,compress:codec={codec}" if codec else "default"
    return disthooks.HookRegistry([text, *own_passes])


def hooked(model: nn.Module, codec: str | None, *own_passes: Any) -> Any:
    return registry(codec, *own_passes).compile(model)


def training(model: Any, *inputs: Any) -> Step:
    parameters = list(model.parameters())

    def step() -> list[Tensor]:
        for parameter in parameters:
            parameter.grad = None
        output = model(*inputs)
        (output.square().mean() if output.dim() else output).backward()
        return [parameter.grad for parameter in parameters]

    return step


def training_each(models: Models, *inputs: Any) -> Variants:
    return {
        name: functools.partial(lambda make: training(make(), *inputs), each)
        for name, each in models.items()
    }


def local_input(world: comms.World, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(world.rank)).to(world.device)


def _tensor_parallel(world: comms.World, codec: str | None, x: Tensor, depth: int) -> Variants:
    torch.manual_seed(world.rank)
    alone = nn.Sequential(*(Block(x.shape[-1], world.size) for _ in range(depth))).to(world.device)
    # One set of weights for all variants: this step's time depends on where they lie in memory.
    model = copy.deepcopy(alone, {id(parameter): parameter for parameter in alone.parameters()})
    for block in model:
        block.combine = lambda share: collectives.all_reduce(share, "sum", _everyone())  # type: ignore[assignment]

    def inference(compiled: Any) -> Step:
        return torch.no_grad()(lambda: [compiled(x)])

    def ours(passes: str) -> Step:
        return inference(hooked(model, codec, passes))

    return {
        "floor": lambda: inference(torch.compile(alone)),
        "torch.compile": lambda: inference(torch.compile(model)),
        **{name: functools.partial(ours, passes) for name, passes in _CUTTING.items()},
    }


def decode(world: comms.World, codec: str | None, width: int = 512) -> Variants:
    """Tensor parallel: 8 blocks, one token, 16 all-reduces."""
    return _tensor_parallel(world, codec, torch.randn(1, 1, width, device=world.device), depth=8)


def prefill(world: comms.World, codec: str | None, width: int = 1024) -> Variants:
    """Tensor parallel: one block, 4 prompts of 512 tokens, 2 all-reduces."""
    x = torch.randn(4, 512, width, device=world.device)
    return _tensor_parallel(world, codec, x, depth=1)


def tensor_training(world: comms.World, codec: str | None, width: int = 1024) -> Variants:
    """Tensor parallel by DTensor: 2 blocks, a batch of 2 x 512, forward and backward."""
    x = torch.randn(2, 512, width, device=world.device, requires_grad=True)
    alone = nn.Sequential(*(Block(width, world.size) for _ in range(2))).to(world.device)
    plan: dict[str, Any] = {f"*.{name}": ColwiseParallel() for name in ("qkv", "up")}
    plan |= {f"*.{name}": RowwiseParallel() for name in ("out", "down")}
    model = parallelize_module(blocks(world, width, depth=2), world.mesh, plan)
    models: Models = {
        "floor": lambda: torch.compile(alone),
        "torch.compile": lambda: torch.compile(model),
    }
    models |= {name: functools.partial(hooked, model, codec, p) for name, p in _CUTTING.items()}
    return training_each(models, x)


class _Averaged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> Tensor:
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return collectives.all_reduce(gradient, "avg", _everyone())


class Reparametrized(nn.Module):
    """Runs `model` on `transform` of each parameter, which puts stock collectives in its graphs."""

    def __init__(self, model: nn.Module, transform: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.transform = model, transform

    def forward(self, *inputs: Any) -> Any:
        parameters = {name: self.transform(p) for name, p in self.model.named_parameters()}
        return torch.func.functional_call(self.model, parameters, inputs)


def replicated(model: nn.Module, x: Tensor, codec: str | None) -> Variants:
    def ddp(megabytes: int, *hook: Any) -> Any:
        wrapped = DistributedDataParallel(
            copy.deepcopy(model), bucket_cap_mb=megabytes, gradient_as_bucket_view=True
        )
        if hook:
            wrapped.register_comm_hook(*hook)
        return torch.compile(wrapped)

    def bucketed() -> Any:
        averaged = Reparametrized(copy.deepcopy(model), _Averaged.apply)
        return torch.compile(averaged, options={"bucket_all_reduces_fx": "all"})

    def power_sgd() -> Step:
        # One bucket: on Gloo, the hook's steps for several can pair up wrongly.
        step = training(ddp(1000, PowerSGDState(None, 4, 2), powerSGD_hook), x)
        for _ in range(2):  # It is exact in its first two steps.
            step()
        return step

    models: Models = {
        "floor": lambda: torch.compile(copy.deepcopy(model)),
        "DDP": lambda: ddp(25),
        "DDP, 4 MB buckets": lambda: ddp(4),
        "Inductor's bucketing": bucketed,
        "disthooks": lambda: hooked(disthooks.data_parallel(copy.deepcopy(model)), codec),
        "disthooks, DDP hook": lambda: ddp(4, *comms.ddp_hook(codec)),
    }
    variants = training_each(models, x)
    if codec:
        variants["DDP, fp16 hook"] = lambda: training(ddp(4, None, fp16_compress_hook), x)
        variants["DDP, PowerSGD"] = power_sgd
    return variants


def blocks(world: comms.World, width: int, depth: int = 4) -> nn.Module:
    return nn.Sequential(*(Block(width) for _ in range(depth))).to(world.device)


def data_parallel(world: comms.World, codec: str | None, width: int = 384) -> Variants:
    """4 blocks, a batch of 2 x 64, forward and backward."""
    return replicated(blocks(world, width), local_input(world, 2, 64, width), codec)


def codecs(world: comms.World, codec: str | None, width: int = 384) -> Variants:
    """The same, for `codec=auto` beside the two that it chooses from."""
    model, x = blocks(world, width), local_input(world, 2, 64, width)

    def ours(each: str | None) -> Any:
        return hooked(disthooks.data_parallel(copy.deepcopy(model)), each)

    models: Models = {"floor": lambda: torch.compile(copy.deepcopy(model))}
    for each in (None, "int8", "auto"):
        models[f"disthooks, {each or 'exact'}"] = functools.partial(ours, each)
    return training_each(models, x)


class _CausalLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Any:
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss


def llama(world: comms.World, codec: str | None, width: int = 384) -> Variants:
    """Hugging Face's Llama, data parallel: 4 layers, a batch of 2 x 64."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 8 * width // 3, "vocab_size": 2048}
    config = LlamaConfig(**sizes, num_hidden_layers=4, num_attention_heads=width // 64)
    tokens = (local_input(world, 2, 64).abs() * 400).long().clamp_max(2047)
    return replicated(_CausalLoss(LlamaForCausalLM(config)).to(world.device), tokens, codec)


def by_block(model: nn.Module, mesh: Any = None, **options: Any) -> Any:
    """A copy with each block compiled. With a mesh, FSDP2 shards it too."""
    for block in (clone := copy.deepcopy(model)).children():
        block.compile()
        if mesh is not None:
            fully_shard(block, mesh=mesh, **options)
    return clone if mesh is None else fully_shard(clone, mesh=mesh, **options)


def sharded(world: comms.World, codec: str | None, width: int = 384) -> Variants:
    """The same blocks, sharded. Every variant frees its weights and gathers them again."""
    model, x = blocks(world, width), local_input(world, 2, 64, width)
    make = functools.partial(by_block, model, world.mesh)
    models: Models = {
        "floor": lambda: torch.compile(model),
        "FSDP2": make,
        "disthooks, FSDP2 under run": lambda: registry(codec).attach(make()),
        "disthooks": lambda: hooked(
            disthooks.data_parallel(copy.deepcopy(model), shard=True), codec
        ),
    }
    return training_each(models, x)


def stock_ddp(world: comms.World, codec: str | None, width: int = 384) -> Variants:
    """The same blocks, compiled, in a script that leaves DDP's options alone.

    `attach` is what `disthooks run` does to a script's model.
    """
    model, x = blocks(world, width), local_input(world, 2, 64, width)

    def make() -> Any:
        return DistributedDataParallel(torch.compile(copy.deepcopy(model)))

    def halved() -> Any:
        (wrapped := make()).register_comm_hook(None, fp16_compress_hook)
        return wrapped

    models: Models = {
        "floor": lambda: torch.compile(model),
        "DDP": make,
        "disthooks": lambda: registry(codec).attach(make()),
    }
    return training_each(models | ({"DDP, fp16 hook": halved} if codec else {}), x)


def stock_fsdp(world: comms.World, codec: str | None, width: int = 384) -> Variants:
    """The same blocks, each compiled and sharded by FSDP2."""
    model, x = blocks(world, width), local_input(world, 2, 64, width)
    make = functools.partial(by_block, model, world.mesh)
    models: Models = {
        "floor": lambda: by_block(model),
        "FSDP2": make,
        "disthooks": lambda: registry(codec).attach(make()),
    }
    if codec:
        both = f"default,compress:codec={codec}:phase=forward,compress:codec={codec}"
        models[f"disthooks, {codec} weights too"] = lambda: disthooks.HookRegistry(both).attach(
            make()
        )
    return training_each(models, x)


def no_collectives(world: comms.World, codec: str | None, width: int = 384) -> Variants:
    """The same blocks, with nothing for a pass to do."""
    model, x = blocks(world, width), local_input(world, 2, 64, width)
    return {
        "floor": lambda: training(torch.compile(model), x),
        "disthooks": lambda: training(hooked(model, codec), x),
    }


def _exchanging(
    model: Any, replica: str, codec: str | None, *inputs: Any, chunked: bool = False
) -> Variants:
    """For a model with an `exchange` method, whose submodule `replica` is data parallel."""

    def variant(wrap: Callable[[nn.Module], nn.Module]) -> Any:
        clone = copy.deepcopy(model)
        setattr(clone, replica, wrap(getattr(clone, replica)))
        return clone

    def stock(capture: bool, **options: Any) -> Step:
        averaged = variant(lambda part: Reparametrized(part, _Averaged.apply))
        # Differing options keep the variants from sharing compiled code.
        step = training(
            torch.compile(averaged, options={"comment_origin": capture, **options}), *inputs
        )
        return _capturing(step) if capture else step

    def ours(*passes: str) -> Step:
        return training(hooked(variant(disthooks.data_parallel), codec, *passes), *inputs)

    alone = variant(lambda part: part)
    alone.exchange = lambda rows, *splits: rows
    return {
        "floor": lambda: _capturing(training(torch.compile(alone), *inputs)),
        "torch.compile": lambda: stock(False),
        "torch.compile, one graph": lambda: stock(True),
        "Inductor's bucketing": lambda: stock(True, bucket_all_reduces_fx="all"),
        "disthooks": ours,
        **({"disthooks, chunk": functools.partial(ours, "chunk")} if chunked else {}),
    }


def _capturing(step: Step) -> Step:
    """Compiles `step` now, with data-dependent sizes kept in the graph."""
    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        step()
    return step


def experts(world: comms.World, codec: str | None, width: int = 384, tokens: int = 512) -> Variants:
    """The layer of experts.py, on 512 tokens a rank."""
    router = nn.Linear(width, world.size)
    torch.manual_seed(world.rank + 1)
    layer = ExpertLayer(router, make_expert(width), world).to(world.device)
    x = local_input(world, tokens, width).requires_grad_()
    return _exchanging(layer, "router", codec, x, chunked=True)


def busy_experts(world: comms.World, codec: str | None, width: int = 768) -> Variants:
    """A wider layer on 4,096 tokens a rank, which takes longer to compute than to send."""
    return experts(world, codec, width, tokens=4096)


def recommender(world: comms.World, codec: str | None, width: int = 64) -> Variants:
    """The model of recommender.py: 4 tables and 512 examples a rank."""
    from recommender import ROWS, Dense, Recommender, random_batch

    dense = Dense(4 * world.size, width)
    torch.manual_seed(world.rank + 1)
    model = Recommender(0.1 * torch.randn(4, ROWS, width), dense, world).to(world.device)
    return _exchanging(model, "dense", codec, random_batch(4 * world.size, 512, world.device))


WORKLOADS: dict[str, Callable[..., Variants]] = {
    each.__name__: each
    for each in (
        decode,
        prefill,
        tensor_training,
        data_parallel,
        codecs,
        llama,
        sharded,
        stock_ddp,
        stock_fsdp,
        no_collectives,
        experts,
        busy_experts,
        recommender,
    )
}
