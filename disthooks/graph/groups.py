"""The process groups that passes may work on."""

import torch.distributed as dist

from comms import compat
from comms.agreement.ledger import rank_set_of
from comms.job import state
from disthooks.errors import unknown

Groups = dict[str, tuple[int, str]]  # the size and the rank set of each, by name


def memberships() -> dict[str, list[int]]:
    """The members of each of this rank's groups. Passes leave a group alone if those can change."""
    groups = (item for item in compat.groups().items() if compat.has_fixed_members(item[0]))
    return {name: dist.get_process_group_ranks(group) for group, name in groups}


def group_aliases() -> dict[str, str]:
    """PyTorch's name of each group, by every name that a user may know it by."""
    groups = compat.groups().items()
    names = {name: name for _, name in groups}
    names |= {group.group_desc.removeprefix("mesh_"): name for group, name in groups}
    return names | state.current().reporter.group_names


def group_called(name: str) -> str:
    if name not in (groups := group_aliases()):
        raise unknown("group", name, groups)
    return groups[name]


def known_groups() -> Groups:
    return {name: (len(ranks), rank_set_of(ranks)) for name, ranks in memberships().items()}
