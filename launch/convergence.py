"""Trains two models with each codec, and compares their losses on text that they have not seen.

torchrun --nproc-per-node 3 launch/convergence.py
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.utils import logging

import comms
import disthooks

PRETRAINED = "distilbert/distilgpt2"
CONTEXT = 64
VARIANTS = ("exact", "int8", "int4", "int4 each way", "crude")


@dataclass
class Task:
    title: str
    build: Callable[[], nn.Module]
    training: Tensor  # tokens
    held_out: Tensor
    steps: int
    batch: int  # sequences on each rank
    rate: float
    beta2: float = 0.999
    max_norm: float | None = None  # of the gradients


def tasks() -> dict[str, Task]:
    """The text is Python's language reference. Its topics repeat paragraphs, which count once."""
    paragraphs = sorted({each for topic in topics.values() for each in topic.split("\n\n")})
    random.Random(0).shuffle(paragraphs)
    text = "\n".join(" ".join(each.split()) for each in paragraphs)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(PRETRAINED)(text, verbose=False).input_ids)
    vocabulary, renumbered = tokens.unique(return_inverse=True)
    cut = 96 * CONTEXT
    small = LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=3,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )

    def pretrained() -> nn.Module:
        return AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)

    def fresh() -> nn.Module:
        return AutoModelForCausalLM.from_config(small)

    return {
        "fine-tune": Task(
            "distilgpt2, fine-tuned", pretrained, tokens[cut:], tokens[:cut], 40, 1, 1e-4
        ),
        "scratch": Task(
            "Llama from scratch",
            fresh,
            renumbered[cut:],
            renumbered[:cut],
            400,
            4,
            1e-3,
            beta2=0.95,
            max_norm=1.0,
        ),
    }


def crude(gradient: Tensor) -> Tensor:
    """The control: 4 bits, with one scale for the whole tensor."""
    step = gradient.abs().amax().clamp_min(1e-30) / 7
    return (gradient / step).round_().mul_(step)


def loss_on(model: nn.Module, tokens: Tensor) -> Tensor:
    logits = model(input_ids=tokens[:, :-1], use_cache=False).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def distributed(model: nn.Module, variant: str) -> nn.Module:
    """What to call in place of `model`. Only a compiled model sends its weights through a codec."""
    if variant == "int4 each way":
        hooks = disthooks.HookRegistry(
            "default,compress:codec=int4,compress:codec=int4:phase=forward"
        )
        disthooks.data_parallel(model, shard=True, reshard_after_forward=False)
        compiled: nn.Module = hooks.compile(model, dynamic=False)
        return compiled
    replica = DistributedDataParallel(model, gradient_as_bucket_view=True)
    replica.register_comm_hook(*comms.ddp_hook(variant if variant in ("int8", "int4") else None))
    if variant == "crude":
        for parameter in model.parameters():
            parameter.register_hook(crude)
    return replica


def held_out_loss(world: comms.World, task: Task, variant: str, seed: int) -> float:
    """The seed sets the first weights and the batches, alike for all variants."""
    torch.manual_seed(seed)
    model = task.build().to(world.device).eval()  # There is no dropout.
    replica = distributed(model, variant)
    optimizer = torch.optim.AdamW(model.parameters(), task.rate, (0.9, task.beta2), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / task.steps, 1 - step / task.steps)
    )
    sampler = torch.Generator().manual_seed(seed * world.size + world.rank)
    windows = task.training.unfold(0, CONTEXT + 1, 1)
    for _ in range(task.steps):
        batch = windows[torch.randint(len(windows), (task.batch,), generator=sampler)]
        loss_on(replica, batch.to(world.device)).backward()
        if task.max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), task.max_norm)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    unseen = task.held_out.unfold(0, CONTEXT + 1, CONTEXT).to(world.device)
    with torch.no_grad():
        batches = unseen[world.rank :: world.size].split(4)
        total = torch.stack([loss_on(model, each) * len(each) for each in batches]).sum()
    return float(comms.all_reduce(total)) / len(unseen)


def table(losses: dict[str, list[float]]) -> str:
    """Each run is set against the exact one with its seed."""
    exact, mean = losses["exact"], statistics.fmean
    spread = (max(exact) - min(exact)) / mean(exact)
    lines = [f"  {'exact':13} {mean(exact):.4f}  the seeds are up to {spread:.2%} apart"]
    for variant in list(losses)[1:]:
        over = [ours / theirs - 1 for ours, theirs in zip(losses[variant], exact, strict=True)]
        lines.append(
            f"  {variant:13} {mean(losses[variant]):.4f}  "
            f"{mean(over):+.3%} over exact ({min(over):+.3%} to {max(over):+.3%})"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", choices=["fine-tune", "scratch"])
    parser.add_argument("--variant", choices=VARIANTS[1:], help="only this one, beside exact")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="in place of each model's own")
    args = parser.parse_args()
    if args.seeds < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--seeds and --steps must be at least 1")
    variants = ("exact", args.variant) if args.variant else VARIANTS
    logging.disable_progress_bar()

    with comms.init_comms() as world:
        say = print if world.rank == 0 else lambda *args, **kwargs: None
        started, tables = time.monotonic(), []
        for name, task in tasks().items():
            if args.only not in (None, name):
                continue
            task.steps = args.steps or task.steps
            losses: dict[str, list[float]] = {variant: [] for variant in variants}
            for seed in range(args.seeds):
                for variant in variants:
                    losses[variant].append(loss := held_out_loss(world, task, variant, seed))
                    minutes = (time.monotonic() - started) / 60
                    say(
                        f"{minutes:4.1f} min  {name}, seed {seed}, {variant}: {loss:.4f}",
                        flush=True,
                    )
            heading = f"{task.title}: held-out loss after {task.steps} steps on {world.size} ranks"
            tables.append(f"\n{heading}\n{table(losses)}")
        say("\n".join(tables))


if __name__ == "__main__":
    main()
