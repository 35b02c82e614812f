"""Brings a small tensor's values to the host without making it wait for a GPU."""

import torch
from torch import Tensor


class Readback:
    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._copied = tensor.to("cpu", non_blocking=True), None
        if not tensor.is_cpu:
            device = torch.get_device_module(tensor.device)
            self._copied = device.current_stream(tensor.device).record_event()

    def tensor(self) -> Tensor | None:
        """None until the values are there."""
        return self._copy if self._copied is None or self._copied.query() else None
