"""What is released stays: add lines to samples/api.txt, and never change or remove one.

A signature that gains an optional argument gets a second line.
"""

import dataclasses
import inspect

import pytest
import torch

import comms
import disthooks
from tests.helpers import ROOT

LISTED = (ROOT / "tests/samples/api.txt").read_text().splitlines()
MADE_BY_US = (comms.World, disthooks.PassContext, disthooks.Collective, disthooks.Part)
MADE_BY_US += (disthooks.PassInfo,)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def describe(path, item, instances):
    if inspect.ismodule(item):
        for name in item.__all__:
            yield from describe(f"{path}.{name}", getattr(item, name), instances)
    elif inspect.isclass(item):
        own_init = inspect.isfunction(item.__init__) and item not in MADE_BY_US
        yield f"{path}{signature(item) if own_init else ''}"
        if dataclasses.is_dataclass(item):
            attributes = [field.name for field in dataclasses.fields(item)]
        else:  # A class that sets attributes must have an instance here.
            attributes = vars(instances[item]) if inspect.isfunction(item.__init__) else []
        for name in sorted({*vars(item), *attributes}):
            if not name.startswith("_"):
                yield from describe(f"{path}.{name}", vars(item).get(name), instances)
    else:
        yield f"{path}{signature(item) if inspect.isfunction(item) else ''}"


@pytest.fixture
def surface(fake_groups):
    hooks, instruments = disthooks.HookRegistry(), disthooks.instruments
    with hooks.install() as installation:
        made = [hooks, installation, comms.init_comms(), comms.PeerError("")]
    made += [disthooks.PassContext(torch.fx.Graph(), "post", "inference", 0)]
    made += [instruments.Bisect(0), instruments.PrintGraphs(), instruments.Statistics()]
    made += [disthooks.PassState(torch.nn.Module())]
    instances = {type(each): each for each in made}
    return [
        *describe("comms", comms, instances),
        *describe("disthooks", disthooks, instances),
        *list(describe("disthooks.HookRegistry.install()", type(installation), instances))[1:],
        *sorted(str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("comms")),
    ]


def extends(new, old):
    """Whether every call that the old line allows means the same under the new one."""
    if new == old or "::" in old or not old.endswith(")") or not new.startswith(f"{old[:-1]}, "):
        return new == old
    return all("=" in each or each == "*" for each in new[len(old) + 1 : -1].split(", "))


def test_every_public_name_signature_and_op_schema_is_listed(surface):
    assert [line for line in surface if line not in LISTED] == []


def test_every_listed_line_still_holds(surface):
    assert [old for old in LISTED if not any(extends(new, old) for new in surface)] == []


def test_what_counts_as_an_extension():
    assert extends("f(a, *, b=1)", "f(a)")
    assert not any(extends(new, "f(a=1)") for new in ("f(a=2)", "f(a=1, b)", "f(b=0, a=1)", "f()"))
