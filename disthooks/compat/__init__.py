"""Every use that `disthooks` makes of PyTorch's private interfaces."""

COMPILER_MODULE = "torch._inductor.compile_fx"
