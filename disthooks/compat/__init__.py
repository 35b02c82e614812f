"""Every use that `disthooks` makes of PyTorch's private interfaces. No policy belongs here.

Only `private` and `private_inductor` import them. The other modules here build on those two.
"""

COMPILER_MODULE = "torch._inductor.compile_fx"
