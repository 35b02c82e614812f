"""Unmodified Hugging Face architectures."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import comms
import disthooks
from tests.helpers import assert_same_on_all_ranks, on_ranks, relative_error, started, use_device_of
from tests.sharded import flat


def gpt2():
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 64, "n_positions": 8}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    )
    model.loss_type = "ForCausalLM"
    return model


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))


def loss(model, tokens):
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def error_of_three_steps(compiled, reference):
    """With accumulation and clipping, against one process on the whole batch."""
    rank, size, start = dist.get_rank(), dist.get_world_size(), flat(compiled.parameters())
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (compiled, reference)]
    torch.manual_seed(1)
    for batch in torch.randint(64, (3, 2, size, 2, 8)):
        for number, micro_batch in enumerate(batch):
            with compiled.no_sync() if number == 0 else contextlib.nullcontext():
                (loss(compiled, micro_batch[rank]) / 2).backward()
        loss(reference, batch.view(-1, 8)).backward()
        for optimizer in optimizers:
            norm = torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.2)
            assert flat([norm]) > 0.2
            optimizer.step()
            optimizer.zero_grad()
    return relative_error(flat(compiled.parameters()) - start, flat(reference.parameters()) - start)


def accumulate(make, folder):
    torch.manual_seed(rank := dist.get_rank())
    model = disthooks.data_parallel(make())
    compiled = disthooks.HookRegistry().compile(model, fullgraph=True)
    assert error_of_three_steps(compiled, reference := copy.deepcopy(model)) < 1e-4
    # A step has one bucket, a checksum, and two broadcasts of any buffers. Nothing is left over.
    assert started() == 3 * (2 + 2 * bool(list(model.buffers())))
    assert_same_on_all_ranks(flat(model.parameters()))
    if rank == 0:
        compiled.save_pretrained(folder)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert type(loaded) is type(reference)
        assert torch.equal(flat(loaded.parameters()), flat(model.parameters()))


@pytest.mark.usefixtures("shared_graphs")
@pytest.mark.parametrize(("make", "size"), [(gpt2, 3), (llama, 2)])
def test_training_matches_one_process(make, size, tmp_path):
    on_ranks(accumulate, size, make, tmp_path)


def data_and_tensor_parallel():
    world = comms.init_comms({"dp": 2, "tp": 2})
    use_device_of(world)
    torch.manual_seed(0)
    reference = llama()
    model, tokens = copy.deepcopy(reference), torch.randint(64, (2, 2, 8))
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {
        "self_attn.o_proj": RowwiseParallel()
    }
    plan |= {
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(),
    }
    for layer in model.model.layers:
        parallelize_module(layer, world.mesh["tp"], plan)
    hooks, counts = disthooks.HookRegistry(), []

    def count(graph, ctx):
        if ctx.phase == "backward":
            counts.append(
                sum(each.group == world.group("tp").group_name for each in ctx.collectives())
            )

    hooks.register(count)
    hooks.register(count, name="count again", after="merge")
    compiled = hooks.compile(disthooks.data_parallel(model, world.group("dp")), fullgraph=True)
    loss(compiled, tokens[world.rank // 2]).backward()
    assert started() == 1 + 2 + 2 + 1 + 1  # The first and the last are for the rotary buffers.
    loss(reference, tokens.flatten(0, 1)).backward()
    assert (
        relative_error(*(flat(p.grad for p in each.parameters()) for each in (model, reference)))
        < 1e-5
    )
    return counts


def test_a_2_by_2_mesh_and_merging_llamas_backward():
    assert on_ranks(data_and_tensor_parallel, 4) == [[5, 2]] * 4
