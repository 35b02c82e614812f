"""Replaces a model's parameters with shards."""

import functools
import weakref
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from comms import compat
from comms.training.buffers import buffers_of
from disthooks.compat import dtensors
from disthooks.parallel import broadcast, forward, naming
from disthooks.parallel.sharded import fills, grad, guards, mixing, modules, reads, writes
from disthooks.parallel.sharded.directory import mesh_hashes, sharded_in
from disthooks.parallel.sharded.weight import Weight


def shard_model(model: nn.Module, group: dist.ProcessGroup, ignored: set[str], keeps: bool) -> None:
    """Shards the model's parameters. Those that are already sharded only get new names."""
    weights = {id(p): weight for module in model.modules() for p, weight in sharded_in(module)}
    whole = {name: p for name, p in model.named_parameters() if id(p) not in weights}
    shared = {name: buffer for name, buffer in model.named_buffers() if name not in ignored}
    guards.require_shardable(model, whole)
    for name, tensor in (whole | shared).items():
        broadcast.require_whole(name, tensor, group)
    device = _device(model, group)
    mesh_for = _meshes(model, whole, group, device)
    broadcast.require_alike(whole | shared, group)

    places = defaultdict(list)
    for module in model.modules():
        for name, parameter in compat.tables_of(module)[0].items():
            places[id(parameter)].append((module, name))
    for name in list(whole):  # One at a time, so that each is freed before the next is copied.
        old = whole.pop(name)
        weight = Weight(old, group, mesh_for[getattr(old, "device_mesh", None)], keeps)
        new = _shard(old, weight, group, device)
        weights[id(new)] = weight
        for module, attribute in places[id(old)]:
            setattr(module, attribute, new)
        guards.retire(old, name)
        mesh_hashes.add(hash(weight.mesh))
    _install()
    for buffer in model.buffers():
        if not buffer.is_meta and buffer.device.type != device:
            buffer.data = buffer.to(device)
    for buffer in shared.values():
        broadcast.copy_from_first(buffer, group)

    _name(model, weights, suffix := naming.suffix_of(model, group.group_name))
    for module in model.modules():
        vars(module).pop("_shared_buffers", None)  # An earlier call may have sharded a submodule.
        if next(module.parameters(), None) is not None:
            own = module.named_parameters(recurse=False, remove_duplicate=False)
            keeps_any = any(weights[id(each)].is_kept for each in module.parameters())
            modules.convert(module, {name: weights[id(each)] for name, each in own}, keeps_any)
    if buffers := buffers_of(model, ignored, group, suffix):
        vars(model)["_shared_buffers"] = buffers
    forward.add_no_sync(model, forward.replica_of(model))


@functools.cache
def _install() -> None:
    for part in (fills, grad, guards, mixing, reads, writes):
        part.install()


def _device(model: nn.Module, group: dist.ProcessGroup) -> str:
    """The shards' type of device. A model for NCCL may be too large to be built on its GPU."""
    used = {parameter.device.type for parameter in model.parameters()} - {"cpu", "meta"}
    return min(used, default="cuda" if compat.is_nccl(group, "cuda") else "cpu")


def _meshes(
    model: nn.Module, whole: dict[str, nn.Parameter], group: dist.ProcessGroup, device: str
) -> dict[DeviceMesh | None, DeviceMesh]:
    """The mesh for each parameter's shards, by the mesh that it has now."""
    found: dict[DeviceMesh | None, DeviceMesh] = {}
    for name, parameter in whole.items():
        if isinstance(parameter, DTensor) and parameter.device_mesh not in found:
            if (mesh := dtensors.joined(group, parameter.device_mesh)) is None:
                raise ValueError(
                    f"{name} is a DTensor, so group must be another dimension of its mesh, like "
                    "world.group('dp') beside world.mesh['tp']"
                )
            found[parameter.device_mesh] = mesh
    earlier = [w for m in model.modules() for _, w in sharded_in(m) if w.group == group.group_name]
    # Clipping and fused optimizers need all parameters on one mesh.
    known = [*found.values(), *(weight.mesh for weight in earlier)]
    return found | {None: known[0] if known else DeviceMesh.from_group(group, device)}


@torch.no_grad()
def _shard(old: Tensor, weight: Weight, group: dist.ProcessGroup, device: str) -> nn.Parameter:
    local = compat.local_part(old).detach()
    local = local if local.is_meta else local.to(device)
    broadcast.copy_from_first(local, group)
    new = nn.Parameter(weight.shard_of(local), old.requires_grad)
    vars(new).update(vars(old))  # Scripts mark parameters, as for weight decay.
    return new


def _name(model: nn.Module, weights: dict[int, Weight], suffix: str) -> None:
    names = naming.all_names(model)
    catalog = {each[0]: naming.Listing(weights[key].shape, each) for key, each in names.items()}
    for key, (name, *_) in names.items():
        weight = weights[key]
        weight.name, weight.catalog, weight.model = name, catalog, weakref.ref(model)
        weight.set_label(name + suffix)
