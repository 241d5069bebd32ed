import math

import pytest
import torch

import sparse_attn as sa
from sparse_attn.core.block_lists import NO_CHOICE
from sparse_attn.testing import assert_accurate, random_qkv, references
from tests.fuzz.guards import guarded

INF, NAN = math.inf, math.nan
FREE = dict(first=0, recent=0, min_blocks=0)
CASES = {  # scores of blocks of 4, tokens, budget, options, the list
    "best": ([1, 5, -2, 4, 3], 20, 2, FREE, [1, 3]),
    "negative": ([-3, -1, -2, -0.5], 16, 3, FREE, [1, 2, 3]),
    "forced": ([0, 5, 9, 4, 0, 0], 21, 4, {}, [0, 2, 4, 5]),
    "forced beats infinity": ([0, INF, INF, 0], 16, 3, dict(recent=1), [0, 1, 3]),
    "forced past the budget": ([0] * 6, 24, 1, {}, [0, 4, 5]),
    "ties go to the lower number": ([1, 2, 1, 1, 1], 20, 3, FREE, [0, 1, 2]),
    "zeros tie": ([-0.0, 0.0], 8, 1, FREE, [0]),
    "NaN cannot be ranked": ([INF, 3, NAN, 1], 16, 2, FREE, [0, NO_CHOICE.value]),
    "NaN is forced or dead": ([NAN, 1, 2, NAN, NAN], 16, 3, dict(recent=1), [0, 2, 3]),
    "a share keeps 16": (list(range(30)), 120, 0.1, {}, [0, *range(15, 30)]),
    "dead blocks": ([1, 2, 9, 9], 5, 3, {}, [0, 1]),
    "empty row": ([1, 2], 0, 2, {}, []),
    "a tenth of 30": (list(range(40)), 120, 0.1, FREE, [27, 28, 29]),
    "a tenth of 31": (list(range(40)), 121, 0.1, FREE, [27, 28, 29, 30]),
    "two thirds of 3": ([1, 2, 3], 12, 2 / 3, FREE, [1, 2]),
    "a share of 1": ([1, 2, 3], 12, 1.0, FREE, [0, 1, 2]),
    "min_blocks": ([1, 2, 3], 12, 0.1, FREE | dict(min_blocks=2), [1, 2]),
    "each query's own block": ([9] * 6, 21, 1, dict(first=0, recent=1, new_tokens=6), [3, 4, 5]),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_known_lists(device, kernel_and_reference, case):
    scores, tokens, budget, options, expected = case
    scores = torch.tensor([[scores]], dtype=torch.float32, device=device)
    lengths = torch.tensor([tokens], device=device)
    with guarded(scores, lengths):
        found = sa.top_blocks(scores, lengths, budget, block_size=4, **options)
    width = found.blocks.shape[2]
    assert found.blocks.tolist() == [[expected + [-1] * (width - len(expected))]]
    assert found.counts.tolist() == [len(expected)]


@pytest.mark.parametrize("blocks", [111, 2100, 20_000])
@pytest.mark.parametrize("levels", [3, 10**6], ids=["ties", "distinct"])
def test_equals_a_stable_sort(device, blocks, levels):
    scores = random_qkv((2, blocks, 2), dtype=torch.float32, device=device)[0].mT
    lengths, starts = torch.tensor([[blocks + 7, blocks // 3], [7, 0]], device=device)
    args = (scores * levels).round(), lengths, 0.5
    actual = sa.top_blocks(*args, block_size=1, starts=starts)
    expected = references(sa.top_blocks, *args, block_size=1, starts=starts)[0]
    assert torch.equal(actual.blocks, expected.blocks)
    assert torch.equal(actual.counts, expected.counts)


@pytest.mark.parametrize("blocks", [4000, 8193, 11_111])
@pytest.mark.parametrize("kind", ["equal", "clustered", "negative", "special"])
def test_programs_that_share_a_row_agree(device, blocks, kind):
    """One row, so that it has several parts. Ties and neighbours in the last bit span them all."""
    normal = random_qkv((1, 1, blocks), dtype=torch.float32, device=device)[0]
    scores = {
        "equal": torch.zeros_like(normal),
        "clustered": 1 + (100 * normal).round() * 2**-23,
        "negative": -normal.exp(),
        "special": (normal / normal.round()).masked_fill(normal > 3, NAN),
    }[kind]
    for valid in (blocks, blocks // 2, 0):
        args = scores, torch.tensor([valid], device=device), 0.3
        with guarded(*args[:2]):
            actual = sa.top_blocks(*args, block_size=1)
        expected = references(sa.top_blocks, *args, block_size=1)[0]
        assert torch.equal(actual.blocks, expected.blocks)
        assert torch.equal(actual.counts, expected.counts)


def test_one_trace_serves_every_batch_size(device):
    torch.compiler.reset()
    top = torch.compile(sa.top_blocks, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (3, 4):
            scores = torch.zeros(batch, 1, 9, device=device)
            lengths = torch.full((batch,), 400, device=device)
            assert top(scores, lengths, 5).counts.tolist() == [5] * batch


def test_the_bias_is_centred_and_leaves_recent_blocks_alone(device, kernel_and_reference):
    k = torch.tensor([1, 9, 2, 5, 7, 3, NAN], device=device).view(1, 7, 1, 1)
    q, lengths = torch.tensor([[[1.0], [2.0]]], device=device), torch.tensor([6], device=device)
    summaries = sa.summarize_blocks(k, lengths, block_size=1, method="pooled")
    found = sa.select_blocks(q, summaries, lengths, 5, bias_strength=0.5)
    assert found.blocks.tolist() == [[[0, 1, 3, 4, 5]]]
    assert found.bias.tolist() == [[[-2, 2, -1.5, 0, 0, 0, 0], [-4, 4, -3, 0, 0, 0, 0]]]


def test_the_bias_of_a_ragged_batch(device):
    q, k, _ = random_qkv((2, 6, 64), (2, 200, 2, 64), dtype=torch.float32, device=device)
    lengths = torch.tensor([200, 63], device=device)
    args = q, sa.summarize_blocks(k, lengths, block_size=16, method="pooled"), lengths, 7
    expected = references(sa.select_blocks, *args, bias_strength=3.0)
    actual = sa.select_blocks(*args, bias_strength=3.0)
    assert torch.equal(actual.blocks, expected[0].blocks)
    assert_accurate(actual.bias, *(each.bias for each in expected))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(budget=0), ValueError, "budget must be from 1"),
        (dict(budget=16.0), ValueError, "budget must be a share .* or an int count, got 16.0"),
        (dict(budget=NAN), ValueError, "budget must be a share"),
        (dict(budget=True), TypeError, "budget must be an int or a float, got bool"),
        (dict(budget=1, recent=-1), ValueError, "recent must be from 0"),
    ],
)
def test_bad_arguments(device, options, error, message):
    scores = torch.zeros(1, 1, 4, device=device)
    with pytest.raises(error, match=message):
        sa.top_blocks(scores, scores[0, 0, :1].int(), **options)
