"""PyTorch's private modules that `disthooks` uses, except Inductor's."""

# ruff: noqa: F401

from typing import Any

import torch
import torch.distributed._functional_collectives  # registers `functional_ops`
from torch import _check as check
from torch import _dynamo as dynamo
from torch import _logging as torch_logging
from torch import _TorchCompileInductorWrapper as InductorWrapper
from torch._C import _distributed_c10d as native_c10d
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable, VariableTracker
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as without_transforms
from torch._guards import CompileContext, TracingContext
from torch._ops import HigherOrderOperator, OpOverload
from torch._ops import _OpNamespace as OpNamespace
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode
from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as fsdp_collectives
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.utils import _pytree as pytree
from torch.utils._config_module import _UNSET_SENTINEL as UNSET
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

functional_ops = torch.ops._c10d_functional
has_storage = torch._C._has_storage
native_autograd: Any = torch._C._autograd
without_overrides: Any = torch._C.DisableTorchFunctionSubclass
without_subclasses: Any = torch._C._DisableTorchDispatch
# What optimizers and clipping call. Each changes its lists value by value.
LIST_UPDATES = {
    *(torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_),
    *(torch._foreach_mul_, torch._foreach_add_, torch._foreach_div_, torch._foreach_lerp_),
    *(torch._foreach_addcmul_, torch._foreach_addcdiv_),
}


def fake_store() -> torch.distributed.Store:
    """Its module also registers the `fake` backend, so it loads only when that is wanted."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()
