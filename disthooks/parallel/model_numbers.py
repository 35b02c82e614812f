"""Numbers DDP and FSDP2 models alike on all ranks, so that the check can tell two models apart.

Each process group counts its own models, in the order in which they were made. FSDP2 makes a model
without a collective, so one rank may have more of them than another. Its parameter groups are
therefore counted apart for each layout.
"""

import weakref
from collections import Counter
from typing import Any

import torch.distributed as dist

from comms.text import optional
from disthooks.compat import events

_counts: weakref.WeakKeyDictionary[dist.ProcessGroup, Counter[object]] = weakref.WeakKeyDictionary()
_labels: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_is_following = False


def follow_construction(after_import: events.AfterImport = events.import_now) -> None:
    """From now on, a model gets its number when it is made. An older one gets it when asked."""
    global _is_following
    if not _is_following:
        _is_following = True
        guarded = optional("numbering a model when it is made")
        events.on_construction(after_import, guarded(label_of_ddp), guarded(label_of_shard_set))


def has_label(ddp: Any) -> bool:
    return ddp.reducer in _labels


def label_of_ddp(ddp: Any) -> str:
    return _label(ddp.reducer, ddp.process_group, "DDP", ())


def label_of_shard_set(shard_set: Any) -> str:
    sharded, replicated = events.groups_of(shard_set)
    return _label(shard_set, sharded or replicated, "FSDP2", events.layout_of(shard_set))


def _label(owner: Any, group: dist.ProcessGroup, kind: str, layout: object) -> str:
    if owner not in _labels:
        counts = _counts.setdefault(group, Counter())
        counts[layout] += 1
        _labels[owner] = f"{kind} model {counts[layout]}"
    return _labels[owner]
