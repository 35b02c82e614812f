"""The parts of timing that need no second rank."""

import json
import random
import types

import pytest
import torch

from comms.codecs import CODECS, kernels_for
from comms.watch import device, drift
from comms.watch.codec_error import CodecErrors
from comms.watch.late_ranks import RankWaits, Waits, late_ranks
from comms.watch.totals import Record, Site, Totals
from tests.codec_cases import adam_error_and_bias, lopsided, round_trip
from tests.helpers import needs_fbgemm


def test_a_record_stops_growing_and_still_counts_every_call():
    totals, sites = Totals(0.0, 0.0), [Site(number, {}) for number in range(5)]
    sizes = []
    for step in range(20_000):
        calls = (Record(s, 5 * step + s.number, step, 8, step, step + 0.01, 0, 0) for s in sites)
        totals.add(calls)
        totals.end_step(step, step + 1, step + 1.0, 0.0)
        if step in (4_999, 19_999):
            sizes.append(len(json.dumps(totals.to_json())))
    assert sizes[1] < 1.3 * sizes[0] < 250_000
    record = totals.to_json()
    steps = [record["steady"], *record["apart"]]
    assert sum(row[1] for each in steps for row in each["sites"]) == 5 * 19_999
    assert {row[0] for row in record["sample"]} == set(range(5))
    assert min(row[1] for row in record["sample"]) < 1000


@needs_fbgemm
@pytest.mark.parametrize("shape", [(1000, 768), (48, 16, 3, 3), (3000,)])
def test_the_sampled_errors_are_those_of_the_whole_tensor(shape):
    codec, errors = CODECS["int4"], CodecErrors()
    exact = [lopsided(shape if shape[1:] else (1, *shape), step).view(shape) for step in range(8)]
    lossy = [round_trip(kernels_for(codec, each), [each])[0] for each in exact]
    for each in exact:
        errors.sample([each, torch.zeros(5), torch.zeros(0)], ["weight", "unused", "empty"], codec)
    (found,) = errors.to_json()
    adam_error, bias = adam_error_and_bias(lossy, exact)
    assert (found["name"], found["samples"]) == ("weight", 8)
    assert found["adam_error"] == pytest.approx(adam_error, rel=0.2)
    assert found["bias"] == pytest.approx(bias, abs=0.01)


@needs_fbgemm
def test_an_embedding_with_few_rows_in_use_is_sampled():
    errors, gradient = CodecErrors(), torch.zeros(20_000, 64)
    for _ in range(4):
        gradient[[3, 70, 19_000]] = torch.randn(3, 64)
        errors.sample([gradient], ["embedding"], CODECS["int4"])
    (found,) = errors.to_json()
    assert found["samples"] == 4 and 0.01 < found["adam_error"] < 0.3


@needs_fbgemm
@pytest.mark.parametrize("heights", [(100,) * 3, (100, 100, 100, 100, 101)])
def test_few_samples_or_changing_shapes_give_no_adam_error(heights):
    errors = CodecErrors()
    for height in heights:
        errors.sample([torch.randn(height, 256)], ["activation"], CODECS["int4"])
    (found,) = errors.to_json()
    assert found.keys() == {"name", "codec", "error", "samples"}
    assert (found["samples"], found["error"]) == (len(heights), pytest.approx(0.11, abs=0.02))


def notes(*waits, partial=()):
    """Each rank waits so many seconds in a step of half a second."""
    shares = [Waits(*[2 * wait] * 3, calls=4) for wait in waits]
    return {r: RankWaits(0.5, own, {"all": own}, r in partial) for r, own in enumerate(shares)}


def test_a_rank_with_waits_that_were_not_timed_is_not_named():
    assert list(late_ranks(notes(0.0, 0.0, 0.2, 0.2, partial=[0]))) == [1]


def test_the_heavier_stage_of_another_pipeline_is_not_named_beside_a_slower_rank():
    ranks = notes(0.4, 0.0, 0.4, 0.3)
    by_pipeline = {r: own._replace(groups={f"pp {r // 2}": own.in_all}) for r, own in ranks.items()}
    assert list(late_ranks(by_pipeline)) == [1]


@pytest.mark.parametrize(
    "waits,late",
    [
        ((0.2, 0.0), [1]),
        ((0.4, 0.4, 0.2), [2]),  # behind a slow link
        ((0.2, 0.12, 0.0, 0.2, 0.2), [2]),  # Rank 1 is slow too, and waits all the same.
        ((0.0, 0.0, 0.2, 0.2), [0, 1]),  # a slow host
        ((0.0, 0.0, 0.2), []),  # One rank is early.
        ((0.02, 0.0), []),
    ],
)
def test_who_counts_as_late(waits, late):
    assert list(late_ranks(notes(*waits))) == late


def test_a_device_is_read_in_order_and_never_waited_for(monkeypatch):
    class Event:
        """It has no method that waits."""

        now = passed = 0

        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time = Event.now = Event.now + 1000

        def query(self):
            return self.time <= Event.passed

        def elapsed_time(self, later):
            assert self.query() and later.query()
            return later.time - self.time

    monkeypatch.setattr(torch, "get_device_module", lambda _: types.SimpleNamespace(Event=Event))
    monkeypatch.setattr(device, "monotonic", lambda: host)
    # The host queues all marks at one moment, and the GPU passes one in each second.
    clock, read, host = device.DeviceClock("xpu"), [], 100
    clock.when_passed([clock.mark(), clock.mark()], read.append)
    clock.when_passed([clock.mark(), clock.mark(), clock.mark()], read.append)
    assert not read
    Event.passed, host = Event.now, 110
    clock.when_passed([clock.mark(), clock.mark()], read.append)
    assert read == [[100, 101], [102, 103, 104]]
    # These were recorded at 110, which shows that the GPU had begun 5 s later than it seemed.
    Event.passed, host = Event.now, 120
    clock.when_passed([clock.mark()], read.append)
    assert read[2:] == [[110, 111]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
def test_any_one_changed_bit_shows_in_just_one_part(dtype):
    chance = random.Random(0)
    shapes = [(), (0,), (7, 33), (3, 5, 4, 4), (1001,)]
    weights = {str(shape): torch.randn(shape).to(dtype) for shape in shapes}
    weights["(3, 5, 4, 4)"] = weights["(3, 5, 4, 4)"].to(memory_format=torch.channels_last)
    parts = drift._cut(weights)
    assert len(parts) <= 8

    def sums():
        return [[drift._sum_of_bits(weights[n], *span).item() for n, *span in p] for p in parts]

    for weight in [each for each in weights.values() if each.numel()] * 10:
        before, raw = sums(), weight.untyped_storage()
        raw[chance.randrange(len(raw))] ^= 1 << chance.randrange(8)
        assert sum(old != new for old, new in zip(before, sums(), strict=True)) == 1


def test_a_large_model_takes_more_parts_and_not_larger_ones():
    parts = drift._cut({"huge": torch.empty(1 << 30, device="meta")})
    assert len(parts) == 64 and all(stop - start == 16 << 20 for ((_, start, stop),) in parts)
