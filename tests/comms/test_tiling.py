import itertools
import math
import random

import pytest
import torch
import transformers

from comms.codecs import CODECS, payload_bytes, tiling_of
from comms.codecs.tiling import portions, row_length


def random_buckets():
    chance = random.Random(0)
    sizes = [0, 1, 3, 16, 63, 64, 65, 255, 256, 257, 1000]
    for codec, _ in itertools.product(CODECS.values(), range(60)):
        dimensions = chance.choices([0, 1, 2, 2, 3], k=chance.randint(1, 6))
        shapes = [tuple(chance.choices(sizes, k=count)) for count in dimensions]
        shapes = [shape for shape in shapes if math.prod(shape) < 2e6] or [(5,)]
        yield tiling_of(codec, shapes), chance.randint(1, 9)


def test_spans_cover_a_packet_and_differ_by_a_tile_or_two():
    for tiling, count in random_buckets():
        spans, tile = tiling.spans(count), tiling.codec.tile_bytes(64, 256)
        assert [t for span in spans for t in span.tiles] == list(tiling.whole.tiles)
        assert [0, *(s.stop for s in spans)] == [*(s.start for s in spans), tiling.nbytes]
        assert all(abs(span.nbytes - tiling.nbytes / count) <= tile + 1 for span in spans)


def test_portions_cover_a_buffer_once_and_keep_each_value_in_its_column():
    for tiling, count in random_buckets():
        padded = [each.length + 5 for each in tiling.matrices]
        offsets, length = (0, *itertools.accumulate(padded[:-1])), sum(padded)
        expected, found = torch.zeros(2, length, dtype=torch.int64)
        for offset, (size, width) in zip(offsets, tiling.matrices, strict=True):
            expected[offset : offset + size] = torch.arange(size) % width % 256 + 1
        cut = portions(tiling, offsets, length, count)
        for portion, own in zip(cut, found.split([each.length for each in cut]), strict=True):
            for offset, (size, width) in zip(portion.offsets, portion.tiling.matrices, strict=True):
                own[offset : offset + size] += torch.arange(size) % width % 256 + 1
        assert len(cut) == count and torch.equal(found, expected)


@pytest.mark.parametrize(
    "shape,width",
    [
        ((768,), 768),
        ((1, 1, 768), 768),
        ((50257, 768), 768),
        ((64, 32, 3, 3), 288),
        ((64, 32, 5), 160),
        ((8, 512, 2048), 2048),
        ((256, 128, 17), 128 * 17),
        ((1000, 8), 8),
        ((1000, 3), 3000),
    ],
)
def test_what_counts_as_a_row(shape, width):
    assert row_length(shape) == width


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert", "t5", "vit", "resnet", "mixtral"])
@pytest.mark.parametrize("name,plain_row", [("int8", 256 + 8), ("int4", 128 + 8)])
def test_scales_add_under_two_percent_to_rows_of_256(kind, name, plain_row):
    """Such a row is its codes and 8 bytes of scale and bias. The models have their usual sizes."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind))
    shapes = [each.shape for each in model.parameters()]
    in_rows = sum(map(math.prod, shapes)) / 256 * plain_row
    assert payload_bytes("all_reduce", CODECS[name], 8, shapes) < 1.02 * in_rows
    padded = [(shape[0] + -shape[0] % 8, *shape[1:]) for shape in shapes]
    assert payload_bytes("reduce_scatter", CODECS[name], 8, padded) < 1.02 * in_rows
