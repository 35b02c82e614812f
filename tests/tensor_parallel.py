"""Models that are split between the ranks, beside the whole model in one process."""

import copy
from collections import Counter, defaultdict

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.functional import layer_norm
from torch.utils.checkpoint import checkpoint

import comms
import disthooks
from launch.experts import ExpertLayer, in_one_process, make_expert
from tests.helpers import all_reduce, relative_error, use_device_of
from tests.sharded import flat

WIDTH = 24  # Two ranks and three can share its 6 heads.


class Record(disthooks.Instrument):
    """What the passes counted in each phase, and why they left collectives alone."""

    def __init__(self):
        self.counts, self.reasons = defaultdict(Counter), defaultdict(list)
        self.graphs = set()

    def after(self, graph, info):
        self.counts[info.phase].update(info.counts)
        self.reasons[info.name] += [each.reason for each in info.skipped]
        self.graphs.add((info.phase, info.graph_id))


def counted(record, what):
    return {phase: counts[what] for phase, counts in record.counts.items() if counts[what]}


def compiled(passes, function, **options):
    torch._dynamo.reset()
    hooks = disthooks.HookRegistry(passes, instruments=[record := Record()])
    return hooks.compile(function, fullgraph=True, **options), record


def tensor_mesh():
    world = comms.init_comms({"tp": dist.get_world_size()})
    use_device_of(world)
    torch.manual_seed(0)
    return world.mesh


def assert_like_whole(split, whole, results, expected):
    for found, wanted in zip(results, expected, strict=True):
        assert relative_error(found.detach(), wanted.detach()) < 1e-4
    for (name, mine), theirs in zip(split.named_parameters(), whole.parameters(), strict=True):
        gradient = mine.grad.full_tensor() if isinstance(mine.grad, DTensor) else mine.grad
        assert relative_error(gradient, theirs.grad) < 1e-4, name
        mine.grad = theirs.grad = None


def llama(passes):
    mesh = tensor_mesh()
    sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_attention_heads": 6}
    config = transformers.LlamaConfig(**sizes, vocab_size=60, num_hidden_layers=1)
    whole = transformers.LlamaForCausalLM(config)
    for name, parameter in whole.named_parameters():
        nn.init.normal_(parameter, *((1, 0.3) if "norm" in name else (0, 0.2)))
    columns = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    plan = {f"layers.*.{name}_proj": ColwiseParallel() for name in columns}
    plan |= {f"layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    plan["embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    parallelize_module((split := copy.deepcopy(whole)).model, mesh, plan)
    run, record = compiled(passes, split)
    tokens = torch.randint(60, (1, 23))
    outputs = [each(input_ids=tokens, labels=tokens, use_cache=False) for each in (run, whole)]
    for output in outputs:
        output.loss.backward()
    assert_like_whole(split, whole, *((each.loss, each.logits) for each in outputs))
    return record


class Block(nn.Module):
    """LayerNorm, biases, and a mixing of tokens that is not row-wise."""

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.mix, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        for parameter in (*self.norm1.parameters(), *self.norm2.parameters()):
            nn.init.normal_(parameter, 0.5, 0.3)

    def forward(self, x):
        x = x + self.out(self.mix(self.norm1(x)).cumsum(1).tanh())
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


def split_blocks(by_sequence=False):
    mesh, whole = tensor_mesh(), nn.Sequential(Block(), nn.LayerNorm(WIDTH))
    nn.init.normal_(whole[-1].weight, 1, 0.3)
    layout = Shard(1) if by_sequence else Replicate()
    plan = {f"0.{name}": ColwiseParallel(input_layouts=layout) for name in ("mix", "up")}
    plan |= {f"0.{name}": RowwiseParallel(output_layouts=layout) for name in ("out", "down")}
    if by_sequence:
        names = ("0.norm1", "0.norm2", "1")
        plan |= {name: SequenceParallel(use_local_output=True) for name in names}
    return parallelize_module(copy.deepcopy(whole), mesh, plan), whole


def blocks(passes, shapes=((2, 7),), by_sequence=False, **options):
    """With `by_sequence`, DTensor itself keeps the stream cut, and gathers along dimension 1."""
    split, whole = split_blocks(by_sequence=by_sequence)
    run, record = compiled(passes, split, **options)

    def own(tensor):
        return tensor.chunk(dist.get_world_size(), 1)[dist.get_rank()] if by_sequence else tensor

    for shape in shapes:
        x, gradient = torch.randn(2, *shape, WIDTH).unbind()
        mine, x = own(x).clone().requires_grad_(), x.clone().requires_grad_()
        (found := run(mine)).backward(own(gradient).contiguous())
        (wanted := whole(x)).backward(gradient)
        assert_like_whole(split, whole, (found, mine.grad), (own(wanted), own(x.grad)))
    return record


def experts(passes):
    world = comms.init_comms()
    torch.manual_seed(0)
    router = nn.Linear(WIDTH, world.size)
    everyones = nn.ModuleList(make_expert(WIDTH) for _ in range(world.size))
    layer = ExpertLayer(copy.deepcopy(router), copy.deepcopy(everyones[world.rank]), world)
    run, record = compiled(passes, layer)
    for skew in (0, 1, 30):  # With the last, some expert gets no token.
        tokens = torch.randn(world.size, 37, WIDTH) + skew * torch.randn(WIDTH)
        mine, tokens = tokens[world.rank].clone().requires_grad_(), tokens.requires_grad_()
        wanted = in_one_process(router, everyones, tokens.flatten(0, 1)).view_as(tokens)
        for output in (found := run(mine), wanted):
            output.square().sum().backward()
        results = [found, mine.grad, *(each.grad for each in layer.expert.parameters())]
        expected = [wanted[world.rank], tokens.grad[world.rank]]
        expected += [each.grad for each in everyones[world.rank].parameters()]
        for result, value in zip(results, expected, strict=True):
            assert (result - value).norm() <= 1e-4 * value.norm()
        for module in (layer, everyones):
            module.zero_grad()
    return record


class Share(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: all_reduce(gradient.contiguous()))


class Combine(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: all_reduce(x))
    backward = staticmethod(lambda ctx, gradient: gradient)


class ByHand(nn.Module):
    """Two of Megatron's blocks. Each rank has its own matmuls, and all have the same norms."""

    def __init__(self, dropout=0.0, checkpointed=False):
        super().__init__()
        torch.manual_seed(dist.get_rank())
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        torch.manual_seed(0)
        self.gains = nn.Parameter(torch.randn(2, WIDTH))
        self.dropout, self.checkpointed = nn.Dropout(dropout), checkpointed

    def block(self, x, number):
        normed = layer_norm(x, (WIDTH,), self.gains[number])
        return x + self.dropout(Combine.apply(self.layers[number](Share.apply(normed))))

    def forward(self, x):
        for number in range(2):
            if self.checkpointed:
                x = checkpoint(self.block, x, number, use_reentrant=False)
            else:
                x = self.block(x, number)
        return x


def step(model, x):
    """The output and all gradients."""
    model.zero_grad()
    torch.manual_seed(1)
    (output := model(x := x.detach().requires_grad_())).sin().sum().backward()
    return flat([output, x.grad, *(each.grad for each in model.parameters())])


def saved_bytes(model, x):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x).sum().backward()
    return sum(storages.values())
