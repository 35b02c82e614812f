"""What Adam feels of each codec in a real model: `python -m tests.measure.adam [MODEL]`.

The weights are fixed. Each of 4 ranks has 256 tokens a step, so every gradient is rounded twice.
"""

import sys
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import comms
from comms.codecs import CODECS, payload_bytes
from disthooks.testing import run_ranks

NAMES, RANKS, STEPS = ("int8", "int4"), 4, 6


def errors_by_parameter(name):
    """Each parameter's shape, and for each codec its Adam error and bias."""
    rank, model = dist.get_rank(), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    windows, sampler = tokens.unfold(0, 64, 1), torch.Generator().manual_seed(rank)
    squares, sums = {}, {}  # over the steps, for this rank's quarter of the values
    for _ in range(STEPS):
        batch = windows[torch.randint(len(windows), (4,), generator=sampler)]
        model.zero_grad()
        model(input_ids=batch, labels=batch).loss.backward()
        for key, parameter in model.named_parameters():
            exact, *lossy = (
                comms.all_reduce(parameter.grad, "avg", codec=codec).view(-1)[rank::RANKS].double()
                for codec in (None, *NAMES)
            )
            errors = torch.stack(lossy) - exact
            squares[key] = exact * exact + squares.get(key, 0)
            sums[key] = torch.stack([errors * errors, errors * exact]).add_(sums.get(key, 0))
    results = {}
    for key, parameter in model.named_parameters():
        used = squares[key] > 0
        totals = comms.all_reduce((sums[key][..., used] / squares[key][used]).sum(-1))
        squared_errors, biases = totals / comms.all_reduce(used.sum())
        figures = zip(squared_errors.sqrt().tolist(), biases.tolist(), strict=True)
        results[key] = tuple(parameter.shape), dict(zip(NAMES, figures, strict=True))
    return results


def main(name="distilbert/distilgpt2"):
    results = run_ranks(errors_by_parameter, RANKS, name, timeout=3000)[0]
    shapes = [shape for shape, _ in results.values()]
    values = sum(torch.Size(shape).numel() for shape in shapes)
    for codec in NAMES:
        nbytes = payload_bytes("all_reduce", CODECS[codec], RANKS, shapes)
        print(f"{codec} in {name}: {nbytes / values:.3f} bytes a value")
        for kind, is_matrix in (("matrix", True), ("vector", False)):
            some = {k: f[codec] for k, (s, f) in results.items() if (len(s) > 1) == is_matrix}
            worst = max(some, key=lambda key, some=some: some[key][0])
            biased = max(some, key=lambda key, some=some: abs(some[key][1]))
            print(
                f"  worst {kind}: Adam error {some[worst][0]:.2%} in {worst}, "
                f"bias {some[biased][1]:+.2%} in {biased}"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
