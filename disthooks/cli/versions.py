"""The versions of the installed packages, read without importing them."""

import importlib.metadata

FBGEMM = ("fbgemm-gpu", "fbgemm-gpu-cpu", "fbgemm-gpu-genai")


def installed(*packages: str) -> list[str]:
    """The name and version of each of these packages that is installed."""
    found = (
        (name, next(iter(importlib.metadata.distributions(name=name)), None)) for name in packages
    )
    return [f"{name} {package.version}" for name, package in found if package]


def ours() -> str:
    return "".join(installed("disthooks")) or "disthooks, run from source"


def summary() -> str:
    others = (installed("torch") or ["no torch"]) + (installed(*FBGEMM) or ["no FBGEMM"])
    return f"{ours()} ({', '.join(others)})"
