"""An ordinary TorchRec job, which knows nothing of disthooks. It prints its losses."""

import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM

dist.init_process_group("gloo")
torch.manual_seed(0)
names = ["a", "b"]
tables = [
    EmbeddingBagConfig(name=n, embedding_dim=8, num_embeddings=50, feature_names=[n]) for n in names
]
dlrm = DLRM(EmbeddingBagCollection(tables, device=torch.device("meta")), 4, [8], [1, 1])
sharders = [EmbeddingBagCollectionSharder()]
constraints = {name: ParameterConstraints(sharding_types=["table_wise"]) for name in names}
planner = EmbeddingShardingPlanner(Topology(dist.get_world_size(), "cpu"), constraints=constraints)
plan = planner.collective_plan(dlrm, sharders, dist.group.WORLD)
model = DistributedModelParallel(dlrm, device=torch.device("cpu"), plan=plan, sharders=sharders)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
compiled = torch.compile(model)

torch.manual_seed(1 + dist.get_rank())
losses = []
for _ in range(4):
    lengths = torch.full((2 * 8,), 2, dtype=torch.int32)
    features = KeyedJaggedTensor(keys=names, values=torch.randint(50, (32,)), lengths=lengths)
    loss = (compiled(torch.randn(8, 4), features) - torch.rand(8, 1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(round(loss.item(), 5))
if dist.get_rank() == 0:
    print("losses", losses)
dist.barrier()  # Gloo aborts the process if its threads still hold a tensor as Python exits.
dist.destroy_process_group()
