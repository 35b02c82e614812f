"""What is released stays: add to samples/api.txt, and never change a line of it."""

import dataclasses
import inspect

import torch

import comms
import disthooks
from tests.helpers import ROOT


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def describe(path, item):
    if inspect.ismodule(item):
        for name in item.__all__:
            yield from describe(f"{path}.{name}", getattr(item, name))
    elif inspect.isclass(item):
        made_for_users = item in (
            comms.World,
            disthooks.PassContext,
            disthooks.Collective,
            disthooks.PassInfo,
        )
        own_init = inspect.isfunction(item.__init__) and not made_for_users
        yield f"{path}{signature(item) if own_init else ''}"
        fields = (
            [field.name for field in dataclasses.fields(item)]
            if dataclasses.is_dataclass(item)
            else []
        )
        for name in sorted({*vars(item), *fields}):
            if not name.startswith("_"):
                yield from describe(f"{path}.{name}", vars(item).get(name))
    else:
        yield f"{path}{signature(item) if inspect.isfunction(item) else ''}"


def surface():
    schemas = sorted(
        str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("comms::")
    )
    return [*describe("comms", comms), *describe("disthooks", disthooks), *schemas]


def test_public_names_signatures_and_op_schemas():
    assert surface() == (ROOT / "tests/samples/api.txt").read_text().splitlines()
