"""Brings a small tensor's values to the host without making it wait for a GPU."""

from typing import Any

import torch
from torch import Tensor


class Readback:
    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._copied = tensor.to("cpu", non_blocking=True), None
        if not tensor.is_cpu:
            device = torch.get_device_module(tensor.device)
            self._copied = device.current_stream(tensor.device).record_event()

    def values(self) -> list[Any] | None:
        """None until they are there."""
        return self._copy.tolist() if self._copied is None or self._copied.query() else None
