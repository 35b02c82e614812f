"""A mixture-of-experts layer with one expert on each rank, checked against one process.

How many tokens go where is known only at run time, yet the layer is one graph each way.

    torchrun --nproc-per-node 2 launch/experts.py
"""

import copy

import torch
import torch.distributed._functional_collectives as collectives
from torch import Tensor, nn

import comms
import disthooks


def make_expert(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


class ExpertLayer(nn.Module):
    def __init__(self, router: nn.Module, expert: nn.Module, world: comms.World) -> None:
        super().__init__()
        self.router, self.expert = router, expert
        self.group = world.group("dp").group_name

    def exchange(self, rows: Tensor, received: list[int] | None, sent: list[int] | None) -> Tensor:
        return collectives.all_to_all_single_autograd(rows, received, sent, self.group)

    def forward(self, tokens: Tensor) -> Tensor:
        scores = self.router(tokens).softmax(-1)
        weight, choice = scores.max(-1)
        order = choice.argsort(stable=True)
        counts = (choice[:, None] == torch.arange(scores.shape[1], device=tokens.device)).sum(0)
        sent, received = counts.tolist(), self.exchange(counts, None, None).tolist()
        answers = self.expert(self.exchange(tokens[order], received, sent))
        return self.exchange(answers, sent, received)[order.argsort()] * weight[:, None]


def in_one_process(router: nn.Module, experts: nn.ModuleList, tokens: Tensor) -> Tensor:
    weight, choice = router(tokens).softmax(-1).max(-1)
    answers = torch.stack([expert(tokens) for expert in experts])
    return answers[choice, torch.arange(len(tokens))] * weight[:, None]


def main(routings: int = 50, width: int = 64, count: int = 16) -> None:
    world = comms.init_comms()
    torch.manual_seed(0)
    router = nn.Linear(width, world.size).to(world.device)
    experts = nn.ModuleList(make_expert(width) for _ in range(world.size)).to(world.device)
    # Each rank has its own expert, and a replica of the router.
    layer = ExpertLayer(
        disthooks.data_parallel(copy.deepcopy(router)), copy.deepcopy(experts[world.rank]), world
    )
    compiled = disthooks.HookRegistry().compile(layer)

    for routing in range(routings):
        # The shared offset skews the routing, at times so far that an expert gets nothing.
        tokens = (torch.randn(world.size, count, width) + routing % 4 * torch.randn(width)).to(
            world.device
        )
        for module in (layer, router, experts):
            module.zero_grad()
        output = compiled(tokens[world.rank])
        output.square().sum().backward()
        expected = in_one_process(router, experts, tokens.flatten(0, 1)).view_as(tokens)
        expected.square().sum().backward()

        torch.testing.assert_close(output, expected[world.rank], rtol=1e-4, atol=1e-4)
        for ours, theirs, share in (
            (layer.expert, experts[world.rank], 1),
            (layer.router, router, world.size),
        ):
            for mine, whole in zip(ours.parameters(), theirs.parameters(), strict=True):
                assert whole.grad is not None
                torch.testing.assert_close(mine.grad, whole.grad / share, rtol=1e-3, atol=1e-3)
    if world.rank == 0:
        print(f"{routings} routings on {world.size} ranks: outputs and gradients match one process")


if __name__ == "__main__":
    main()
