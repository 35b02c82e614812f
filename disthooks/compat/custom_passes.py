"""Inductor's settings for custom passes, and the compilation of a backward graph."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from disthooks.compat import tracing
from disthooks.compat.private import UNSET, autograd_config
from disthooks.compat.private_inductor import compiler, config
from disthooks.compat.settings import configured

SETTINGS = {  # by stage
    "joint": "joint_custom_post_pass",
    "pre": "post_grad_custom_pre_pass",
    "post": "post_grad_custom_post_pass",
}


def get(stage: str) -> Any:
    return getattr(config, SETTINGS[stage])


def set_on_this_thread(stage: str, value: Any) -> None:
    setattr(config, SETTINGS[stage], value)


def set_default(stage: str, value: Any) -> None:
    """Sets what the threads with no value of their own see, such as autograd's. None unsets it."""
    config._config[SETTINGS[stage]].env_value_default = value or UNSET  # type: ignore[attr-defined]


def are_on(options: dict[str, Any]) -> bool:
    """Whether post-grad passes run under these options of Inductor's."""
    return bool(options.get("use_post_grad_passes", config.use_post_grad_passes))


@functools.cache
def patch_backward(options: Callable[[], dict[str, Any]]) -> None:
    """From now on, each backward graph compiles with the options that the function gives then.

    Dynamo's compile callbacks cannot do this: `torch.compiler.reset` drops the callbacks, and
    they are not called while another thread compiles.
    """
    compile_backward = compiler().compile_fx_backward

    @functools.wraps(compile_backward)
    def with_options(*args: Any, **kwargs: Any) -> Any:
        with configured(config, **found) if (found := options()) else contextlib.nullcontext():
            return compile_backward(*args, **kwargs)

    compiler().compile_fx_backward = with_options  # type: ignore[attr-defined]


def backward_is_eager() -> bool:
    """Whether a backward graph compiles with its forward, rather than when it first runs."""
    return bool(autograd_config.force_non_lazy_backward_lowering)


def forbid_donated_buffers() -> None:
    """Keeps the backward graph being compiled from overwriting the saved tensors."""
    metadata = getattr(tracing.compilation(), "fw_metadata", None)
    if metadata and metadata.bw_donated_idxs:
        metadata.bw_donated_idxs.clear()  # With tensor subclasses, a second record has this list.
