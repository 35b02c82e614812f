"""Trains a language model on Python's documentation, with hooks on its collectives.

torchrun --nproc-per-node 2 launch/train.py
torchrun --nproc-per-node 2 launch/train.py --model distilbert/distilgpt2 --steps 20 --keep
"""

import argparse
import logging
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import memory
import torch
from models import ByteModel
from torch import Tensor, nn

import comms
import disthooks


class Traffic(logging.Handler):
    """Adds up the plan that each graph logs when it first runs, compiled afresh or cached."""

    def __init__(self) -> None:
        super().__init__()
        self.totals = {side: {"collectives": 0, "bytes": 0} for side in ("before", "after")}

    def emit(self, record: logging.LogRecord) -> None:
        if plan := getattr(record, "plan", None):
            for side, total in self.totals.items():
                for unit in total:
                    total[unit] += plan[side][unit]
        elif record.levelno >= logging.WARNING:
            print(record.getMessage())


def load(name: str | None, context: int) -> tuple[nn.Module, Tensor, Callable[..., Tensor]]:
    """A model, the text as its tokens, and its loss on a batch."""
    text = "\n".join(topics.values())
    if name is None:
        return ByteModel(128, 4, context), torch.tensor(list(text.encode())), lambda m, x: m(x)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    model.loss_type = "ForCausalLM"  # GPT-2 otherwise logs a warning, which breaks the graph.
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"])
    return model, tokens, lambda m, x: m(input_ids=x, labels=x, use_cache=False).loss


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", help="a Hugging Face causal language model")
    parser.add_argument("--passes", default="default,compress:codec=int8")
    parser.add_argument("--shard", action="store_true", help="divide the model among the ranks")
    parser.add_argument(
        "--keep", action="store_true", help="shard it, but keep its weights whole between updates"
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=8, help="sequences on each rank")
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--profile", action="store_true", help="list the kernels of one more step")
    args = parser.parse_args()

    with comms.init_comms() as world:
        say = print if world.rank == 0 else lambda *args, **kwargs: None
        logging.getLogger("disthooks").addHandler(traffic := Traffic())
        logging.getLogger("disthooks").setLevel(logging.INFO)
        torch.manual_seed(args.seed)
        model, tokens, loss_of = load(args.model, args.context)
        hooks = disthooks.HookRegistry(args.passes)
        disthooks.data_parallel(
            model.to(world.device),
            shard=args.shard or args.keep,
            reshard_after_forward=not args.keep,
        )
        compiled = hooks.compile(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5 if args.model else 2e-3)
        sampler = torch.Generator().manual_seed(args.seed * world.size + world.rank)

        def step() -> float:
            starts = torch.randint(len(tokens) - args.context, (args.batch, 1), generator=sampler)
            loss = loss_of(compiled, tokens[starts + torch.arange(args.context)].to(world.device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return float(comms.all_reduce(loss, "avg"))

        say(
            f"{world.size} ranks on {world.device.type}, pipeline {str(hooks)!r}\n"
            "Compiling. The first run can take 1 to 3 minutes; later ones use the cache.",
            flush=True,
        )
        losses, seconds, told = [], [], 0
        for number in range(1, args.steps + 1):
            started = time.perf_counter()
            sent = world.bytes_between_hosts
            if number == 2:  # Loading and compiling are over.
                memory.reset_peak(world.device)
            losses.append(step())
            seconds.append(time.perf_counter() - started)
            if number == 1 or number % max(args.steps // 10, 1) == 0:
                loss, each = (statistics.mean(values[told:]) for values in (losses, seconds))
                say(f"step {number:4}  loss {loss:.4f}  {each * 1e3:6.0f} ms a step", flush=True)
                told = number
        peaks = torch.zeros(world.size, device=world.device)
        peaks[world.rank] = memory.peak(world.device)
        for rank, peak in enumerate(comms.all_reduce(peaks).tolist()):
            say(f"rank {rank}: peak memory {peak:,.0f} MiB")
        if world.size > 1 and losses:
            for side, total in traffic.totals.items():
                say(
                    f"{side:6} the passes: {total['collectives']:3} collectives, "
                    f"a payload of {total['bytes']:11,} bytes"
                )
            mine = torch.tensor(world.bytes_between_hosts - sent, device=world.device)
            crossed = int(comms.all_reduce(mine))
            hint = "" if crossed else ". All ranks share a host, so a codec gains nothing here"
            say(f"between hosts: {crossed:,} bytes a step, from all ranks together{hint}")
        if args.profile:
            with torch.profiler.profile() as profile:
                step()
            for event in profile.key_averages():
                if event.key.startswith(("fbgemm::", "comms::")):
                    say(
                        f"{event.key:54} {event.count:4} calls {event.cpu_time_total / 1e3:8.1f} ms"
                    )
        if later := seconds[1:]:
            say(
                f"step time: {statistics.median(later) * 1e3:.0f} ms, the median after a first "
                f"step of {seconds[0]:.0f} s"
            )


if __name__ == "__main__":
    main()
