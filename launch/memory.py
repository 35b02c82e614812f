"""This process's memory in MiB: that of its GPU's tensors, or on a CPU all that is resident."""

import ctypes
import re
from pathlib import Path

import torch


def in_use(device: torch.device) -> float:
    reset_peak(device)
    return peak(device)


def peak(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # Memory that is free but resident would hide new tensors.
        Path("/proc/self/clear_refs").write_text("5")
