"""Which hooks get a key, and what changes it. Nothing here compiles, and no hook runs."""

import argparse
import importlib
import pathlib
import sys
import textwrap
import uuid

import pytest
import torch

from disthooks.driver.cache_key.fingerprint import Unkeyable, fingerprint

torch.library.define("tests::fused", "(Tensor a, int b) -> Tensor")

PRELUDE = """
import collections, configparser, contextlib, ctypes, dataclasses, datetime, enum, functools
import importlib, io, itertools, json, logging, math, operator, os, pathlib, pickle, re, socket
import sqlite3, sys, time, types, typing, urllib.request, warnings
import numpy as np
import torch
import torch.distributed as dist
import disthooks
aten = torch.ops.aten
"""


@pytest.fixture
def key(tmp_path, monkeypatch):
    """The key of a hook in a module that is imported afresh. The last line is the hook's body."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def key(source, helper="", vouched=False):
        source = textwrap.dedent(source).strip()
        if "hook" not in source.replace("disthooks", ""):
            setup, _, body = source.rpartition("\n")
            source = f"{setup}\ndef hook(graph, ctx): {body}"
        for name, text in (("key_hook", PRELUDE + source), ("key_helper", helper)):
            (tmp_path / f"{name}.py").write_text(text)
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        return fingerprint(importlib.import_module("key_hook").hook, vouched).digest

    return key


UNREPEATABLE = [
    "time.time()",
    "from time import perf_counter as now\nnow()",
    "import time as clock; clock.time()",
    "from os import getpid; getpid()",
    "datetime.datetime.now()",
    "now = datetime.date.today\nnow()",
    "day = datetime.date(2000, 1, 1)\nday.today()",
    "os.getpid()",
    "os.uname().nodename",
    "socket.gethostname()",
    "os.path.getsize('f')",
    "json.load(sys.stdin)",
    "pickle.loads(b'')",
    "configparser.ConfigParser().read('f')",
    "settings = configparser.ConfigParser()\nsettings.read('f')",
    "sqlite3.connect('f')",
    "urllib.request.urlopen('file:f')",
    "importlib.import_module('m')",
    "sys.modules['m'].F",
    "__import__('m')",
    "exec('F = 1')",
    "globals()['F']",
    "hash('a')",
    "id(graph)",
    "open('f', 'a+').read()",
    "open('f', 'a' if ctx.rank else 'r')",
    "open('f', 'r' if ctx.rank else 'a')",
    "open('log', 'a').write(open('f').read())",
    "opener = open\nopener('f')",
    "io.FileIO('f')",
    "text = io.StringIO('1')\ntext.getvalue()",
    "pathlib.Path('f').read_text()",
    "path = pathlib.Path('f')\npath.is_dir()",
    "path = pathlib.Path('f')\n(path / 'g').open()",
    "read = pathlib.Path('f').read_text\nread()",
    "path = pathlib.Path('f')\ngetattr(path, 'read_' + ctx.phase)()",
    "dict(os.environ)",
    "os.environ[ctx.phase.upper()]",
    "os.getenv(ctx.phase)",
    "np.loadtxt('f')",
    "from numpy import loadtxt\nloadtxt('f')",
    "from numpy import fromfile\nfromfile('f')",
    "name = 'loadtxt'\ngetattr(np, name)('f')",
    "getattr(np, 'load' + 'txt'[: ctx.rank])('f')",
    "vars(np)['loadtxt']('f')",
    "np.__dict__[ctx.phase]('f')",
    "operator.attrgetter('loadtxt')(np)('f')",
    "get = operator.methodcaller('loadtxt', 'f')\nget(np)",
    "def read(library): return library.loadtxt('f')\nread(np)",
    "(np if ctx.rank else math).loadtxt('f')",
    "np.random.rand()",
    "getattr(np, 'random').rand()",
    "now = np.frompyfunc(lambda x: time.time(), 1, 1)\nnow(1)",
    "from numpy.random import rand\nrand()",
    "numbers = np.random.default_rng()\nnumbers.random()",
    "torch.load('f')",
    "[node.meta.get('source_fn_stack') for node in graph.nodes]",
    "ctx.graph_id",
    "from numpy.random import PCG64\nPCG64().random_raw()",
    "from markupsafe import _speedups as native\ngetattr(native, ctx.phase)()",
    "'{0.graph_id}'.format(ctx)",
    "getattr(ctx, 'graph_id')",
    "getattr(ctx, 'graph_' + ctx.phase)",
    "vars(ctx)",
    "get = operator.attrgetter('graph_id')\nget(ctx)",
    "logging.getLogger('mine').isEnabledFor(10)",
    "import contextvars\nfactor = contextvars.ContextVar('f')\nfactor.get()",
    "import threading\nmine = threading.local()\nmine.f",
    "import weakref\nmine = weakref.ref(torch)\nmine()",
    "torch.from_file('f')",
    "class A:\n 'text'\nA.__doc__",
    "np.sum([1])",
    "path = pathlib.Path('f')\npath.name",
    "'A' in os.environ",
    "getattr(torch, ctx.phase)",
    "import torch; torch.ones",
    "torch.rand(1)",
    "torch.randint_like(torch.ones(1), 9)",
    "from torch import randperm\nrandperm(9)",
    "torch.initial_seed()",
    "torch.ones(1).normal_()",
    "torch.Tensor.uniform_(torch.ones(1))",
    "draw = torch.ones(1).uniform_\ndraw()",
    "torch.nn.functional.dropout(torch.ones(1))",
    "torch.nn.init.normal_(torch.ones(1))",
    "torch.nn.Linear(1, 1).weight",
    "torch.Generator().seed()",
    "generator = torch.Generator()\ngenerator.seed()",
    "torch.ops.aten.rand([1])",
    "aten.rand.default([1])",
    "draw = aten.rand; draw([1])",
    "ops = [aten.rand]\nops[0]([1])",
    "draw = functools.partial(aten.rand, [1])\ndraw()",
    "box = types.SimpleNamespace(op=aten.rand)\nbox.op([1])",
    "list(map(aten.rand, [[1]]))",
    "getattr(aten, 'rand')([1])",
    "torch.ops.tests.fused(torch.ones(1), 1)",
    "torch.cuda.mem_get_info()",
    "ctypes.CDLL(None).rand()",
    "from markupsafe._speedups import _escape_inner\n_escape_inner('')",
    "@functools.cache\ndef now(): return time.time()\nnow()",
    "@contextlib.contextmanager\ndef now(): yield time.time()\nnow()",
    "class Meta(type):\n def __call__(cls): return time.time()\nclass A(metaclass=Meta): ...\nA()",
    "class A(enum.Enum):\n B = 1\n def f(self): return time.time()\nb = A.B\nb.f()",
    "class A(configparser.ConfigParser): ...\nA()",
    "now = dataclasses.field(default_factory=time.time)\n"
    "@dataclasses.dataclass\nclass A:\n t: float = now\nA()",
]


@pytest.mark.parametrize("source", UNREPEATABLE)
def test_what_is_not_known_to_be_safe_has_no_key_unless_vouched_for(key, source):
    with pytest.raises(Unkeyable):
        key(source)
    assert key(source, vouched=True) == key(source, vouched=True)


# Each `$` is edited, in the hook's module or in its helper.
EDITED = [
    "class A(enum.Enum):\n B = $\nb = A.B\nb.value",
    "class A(enum.Enum):\n B = 1\n def f(self): return $\nb = A.B\nb.f()",
    "class A(enum.IntFlag):\n B = 1\nA.factor = $\nb = A.B\nb.factor",
    "class A(enum.StrEnum):\n B = 'b'\n @property\n def f(self): return $\nb = A.B\nb.f",
    "A = enum.Enum('A', {'B': $})\nA.B.value",
    "class A(str):\n def f(self): return $\na = A()\na.f()",
    "class A(str): ...\na = A('$')\nint(a)",
    "class A(float): ...\na = A()\na.f = $\na.f",
    "class Meta(type):\n f = $\nclass A(metaclass=Meta): ...\nA.f",
    "class D:\n def __get__(self, *_): return $\nclass A:\n f = D()\nA.f",
    "class D(property):\n def __get__(self, *_): return $\nclass A:\n f = D()\nA.f",
    "class A:\n __factor__ = $\nA.__factor__",
    "class A:\n def __getattr__(self, name): return $\na = A()\na.f",
    "class A:\n __slots__ = ('__f',)\n def __init__(self, f): self.__f = f\na = A($)\na",
    "class A(Exception):\n f = $\nA.f",
    "A = dataclasses.make_dataclass('A', [('f', int, $)])\nA().f",
    "class A(typing.NamedTuple):\n f: int = $\nA().f",
    "a = collections.namedtuple('A', 'f')($)\na.f",
    "exec('class A: f = $', names := {})\nA = names['A']\nA.f",
    "exec('def hook(graph, ctx): return $', names := {})\nhook = names['hook']",
    "get = operator.itemgetter($)\nget(graph)",
    "table = np.array([$])\ntable.sum()",
    "table = torch.tensor([$])\ntable.sum().item()",
    "table = torch.ones(1)\ntable.f = $\ntable.f",
    "import key_helper\nkey_helper.F",
    "import key_helper\ngetattr(key_helper, 'lazy')",
    "import key_helper\nkey_helper.lazy",
    "import key_helper\n'{0.F}'.format(key_helper)",
    "import key_helper\ngetattr(key_helper, ctx.phase)",
    "import key_helper\nbox = [key_helper]\nbox[0].F",
    "import key_helper as helper; helper.scale(graph)",
    "@torch.no_grad()\ndef hook(graph, ctx): return $",
    "@contextlib.contextmanager\ndef f(): yield $\nf()",
    "path = pathlib.PurePath('f$')\nprint(path.name, file=sys.stderr)",
    "@functools.cache\ndef f(): return F\nF = $\nf()\nF = 0\nf()",
    "class A: ...\nclass B(A): ...\nA.f = $\nB().f",
    "def outer(f): return lambda: f\nget = outer($)\nget()",
    "table = torch.ones(1, requires_grad=True)\n(table * $).backward()\ntable.grad",
    "log = logging.getLogger('edited')\nlog.setLevel($)\nlog.isEnabledFor(1)",
    "import argparse\nargs = argparse.Namespace(f=$)\nargs.f",
    "from key_helper import F; F",
    "import key_helper; key_helper.F",
    "NAME = 'FACTOR'\nos.getenv(NAME, $), os.environ['A'], os.environ.get('B'), sys.argv",
    "torch.float16, torch.__version__, torch.finfo, $",
    "a = [torch.Tag.pointwise, dist.ReduceOp.SUM, re.I, int | str, list[int]]\na, $",
    """
    log = logging.getLogger(__name__)
    def hook(graph, ctx):
        from torch.nn.functional import silu
        from torch.fx import Node
        def is_wave(node):
            return node.target in (aten.sin.default, aten.cos.default)
        for node in filter(is_wave, list(graph.nodes)):
            assert is_wave(node) and isinstance(node, Node), f"{node} is no wave"
            with graph.inserting_before(node):
                new = graph.call_function(torch.ops.aten.mul.Tensor, (node, $))
            new.meta["val"] = silu(torch.empty_like(node.meta["val"], dtype=torch.bfloat16))
            node.replace_all_uses_with(graph.call_function(operator.getitem, (new, 0)))
            log.info("%s", dist.get_world_size())
            ctx.count("load")
        with open("log", "a") as file:
            print(graph, file=file)
    """,
    """
    Item = typing.TypeVar("Item")
    log = logging.getLogger("mine")
    @dataclasses.dataclass(frozen=True)
    class Mine(disthooks.Pass, typing.Generic[Item]):
        dtype: str = "bfloat16"
        sizes: list[int] = dataclasses.field(default_factory=lambda: [$])
        def apply(self, graph, ctx):
            found = collections.defaultdict(list)
            ordered = sorted(ctx.collectives(), key=operator.attrgetter("op"))
            for a, b in itertools.pairwise(ordered):
                if re.match("all_", a.kind) and math.prod(self.sizes) < typing.cast(int, a.nbytes):
                    found[self.dtype, a.wait].append(functools.reduce(max, [b]))
            try:
                disthooks.passes.Bucket(max_mb=1).apply(graph, ctx)
            except ValueError as error:
                warnings.warn(json.dumps(dataclasses.asdict(self)))
                raise disthooks.PassError(collections.Counter(found)) from error
    hook = Mine()
    """,
    """
    from torch._inductor import pattern_matcher as pm
    patterns = pm.PatternMatcherPass()
    @pm.register_graph_pattern(
        pm.CallFunction(aten.mm.default, pm.Arg(), pm.KeywordArg("b"), _users=pm.MULTIPLE),
        pass_dict=patterns,
    )
    def scale(match, a, b):
        match.replace_by_example(lambda a, b: torch.mm(a, b) * $, [a, b])
    ctx.count("matched", patterns.apply(graph))
    """,
    """
    from torch._inductor import pattern_matcher as pm
    patterns = pm.PatternMatcherPass()
    def search(a): return torch.relu(a @ a)
    def replacement(a): return torch.ops.tests.fused(a, $)
    pm.register_replacement(search, replacement, [torch.ones(2, 2)], pm.fwd_only, patterns)
    patterns.apply(graph)
    """,
]
HELPER = """
F = $
def __getattr__(name):
    if name == "lazy":
        return $
    raise AttributeError(name)
def scale(graph): return F
"""


@pytest.mark.parametrize("source", EDITED, ids=range(len(EDITED)))
def test_an_ordinary_hook_has_a_key_that_follows_its_edits(key, source):
    first, edited, again = (
        key(source.replace("$", number), HELPER.replace("$", number)) for number in ("1", "2", "1")
    )
    assert first == again != edited


@pytest.mark.parametrize(
    "source",
    [
        "import key_helper; key_helper.F, time.time()",
        "import key_helper\ngetattr(key_helper, ctx.phase.upper())",
        "'KEY_FACTOR' in os.environ",
        "table = np.array([$])\nnp.sum(table)",
        "class A:\n @functools.cached_property\n"
        " def f(self): return F\na, F = A(), $\na.f\nF = 0\na.f, time.time()",
        "model = torch.nn.Flatten($)\nmodel",
        "@functools.lru_cache(8)\ndef f(): return F\nF = $\nf()\nF = 0\nf()",
    ],
)
def test_a_cache_key_does_not_hide_the_edits_that_can_be_read(key, source, monkeypatch):
    with pytest.raises(Unkeyable):
        key(source.replace("$", "1"), "F = 1")
    keys = []
    for number in "121":
        monkeypatch.setenv("KEY_FACTOR", number)
        keys.append(key(source.replace("$", number), f"F = {number}", vouched=True))
    assert keys[0] == keys[2] != keys[1]


def test_an_object_that_raises_when_read_has_no_key(key):
    with pytest.raises(Unkeyable, match="ZeroDivisionError"):
        key("class A(list):\n def __iter__(self): 1 / 0\na = A()\na")


def test_the_warning_names_what_is_not_known(key):
    with pytest.raises(Unkeyable, match=r"uses numpy\..*loadtxt, which is not known"):
        key("np.loadtxt('f')")


@pytest.mark.parametrize(
    "make",
    [pathlib.Path, lambda text: uuid.UUID(text * 32), lambda text: argparse.Namespace(a=text)],
)
def test_the_value_of_a_cache_key_may_be_any_readable_object(make):
    assert fingerprint(make("1")) == fingerprint(make("1")) != fingerprint(make("2"))
