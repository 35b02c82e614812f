from dataclasses import dataclass

import pytest

from disthooks import HookRegistry, Pass
from disthooks.passes import Bucket, Compress
from disthooks.testing import apply_passes

BY_PHASE = "compress:codec=bf16:phase=forward,compress:codec=bf16:phase=backward:exclude=a|b"


@dataclass(frozen=True)
class MyPass(Pass):
    times: int = 1
    loud: bool = False

    def apply(self, graph, ctx):
        ctx.count("runs", self.times)


def first(graph, ctx):
    pass


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("", ""),
        ("overlap, bucket", "bucket,overlap"),
        ("default,-same_host,compress:codec=bf16", "merge,bucket,compress:codec=bf16,overlap"),
        ("bucket:max_mb=0.5,default", "default,bucket:max_mb=0.5"),
        ("default,overlap:max_in_flight_mb=8", "default,overlap:max_in_flight_mb=8"),
        (
            f"merge,{__name__}.MyPass:loud=true:times=3",
            f"{__name__}.MyPass:times=3:loud=true,merge",
        ),
        (f"{__name__}.first,merge,-first", "merge"),
        (f"{BY_PHASE},default", f"default,{BY_PHASE}"),
        (f"{BY_PHASE},merge,-compress", "merge"),
        (f"{BY_PHASE},-compress#2", BY_PHASE.split(",")[0]),
        (["overlap", Bucket(max_mb=2), first], f"{__name__}.first,bucket:max_mb=2,overlap"),
    ],
)
def test_text_prints_back(text, printed):
    assert str(HookRegistry(text)) == str(HookRegistry(printed)) == printed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("buckit", "did you mean 'bucket'"),
        ("default,-overlpa", "did you mean 'overlap'"),
        ("bucket:max_md=1", "did you mean 'max_mb'"),
        ("bucket:max_mb=big", "must be float"),
        ("bucket:max_mb=-1", "zero or more"),
        ("bucket:max_mb", "max_mb=VALUE"),
        ("bucket,bucket", "twice"),
        ("compress:codec=bf16,compress:codec=bf16", "twice"),
        ("compress:codec=bf16:exclude=(", "no regular expression"),
        ("compress:codec=bf16:exclude=", "must be a pattern"),
        ("compress:codec=int9", "no codec 'int9'"),
        ("compress:phase=backwards", "did you mean 'backward'"),
        ("no_such.module", "cannot import"),
    ],
)
def test_bad_text(text, message):
    with pytest.raises(ValueError, match=message):
        HookRegistry(text)


@pytest.mark.parametrize(
    ("text", "printed", "advice"),
    [
        ("-same_host", "", "default,-same_host"),
        (" -same_host, -bucket", "", "default,-same_host,-bucket"),
        ("-same_host,default", "default", "default,-same_host"),
        ("compress:codec=bf16,-overlap", "compress:codec=bf16", "default,-overlap"),
        ([first, "-merge"], f"{__name__}.first", "default,-merge"),
        ("default,-same_host,-compress", "merge,bucket,overlap", None),
        ("merge,bucket,-merge", "bucket", None),
        ("", "", None),
    ],
)
def test_a_removal_from_nothing_warns_once(text, printed, advice, caplog):
    assert str(HookRegistry(text)) == str(HookRegistry(text)) == printed
    assert [message.split("write ")[1] for message in caplog.messages] == (
        [repr(advice)] if advice else []
    )


def order(hooks):
    return [step.name for step in hooks._snapshot().settings.steps]


def test_order():
    hooks = HookRegistry("overlap,bucket")
    hooks.register(first, name="late", after="overlap")
    hooks.register(first, name="middle", after=["bucket"])
    hooks.register(first, name="b", after=["a"])
    assert hooks.register(name="a")(first) is first
    hooks.register(MyPass())
    hooks.register(first, stage="pre")
    assert order(hooks) == ["first", "a", "b", "my_pass", "bucket", "middle", "overlap", "late"]
    hooks.unregister("bucket")
    assert "bucket" not in order(hooks)


def test_before_and_after_compress_mean_all_of_them():
    hooks = HookRegistry(BY_PHASE)
    hooks.register(first, name="late", after="compress")
    hooks.register(first, name="early", before="compress", after="bucket")
    hooks.register(Compress("bf16"))
    assert order(hooks) == ["early", "compress", "compress#2", "compress#3", "late"]
    hooks.unregister("compress")
    assert order(hooks) == ["early", "late"]


def test_what_is_refused():
    hooks = HookRegistry()
    hooks.register(first, name="a", before=["b"])
    with pytest.raises(ValueError, match="already registered"):
        hooks.register(first, name="a")
    with pytest.raises(ValueError, match="cycle: a -> b -> a"):
        hooks.register(first, name="b", before=["a"])
    with pytest.raises(ValueError, match="cycle"):
        hooks.register(first, after=["overlap"], before=["bucket"])
    with pytest.raises(ValueError, match="cannot run before"):
        hooks.register(first, stage="pre", after=["bucket"])
    with pytest.raises(ValueError, match="built-in pass"):
        hooks.register(first, name="compress")
    with pytest.raises(ValueError, match="runs once"):
        hooks.register(Bucket(), name="again")
    with pytest.raises(TypeError, match=r"function \(graph, ctx\)"):
        hooks.register(lambda graph: None)
    with pytest.raises(ValueError, match="unknown pass 'b'"):
        hooks.compile(abs)
    with pytest.raises(ValueError, match="backend cannot be 'eager'"):
        HookRegistry().compile(abs, backend="eager")
    with pytest.raises(ValueError, match="no graph"):
        apply_passes("", lambda: 1)
