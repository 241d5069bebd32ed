"""The accuracy rule has to be able to fail."""

import math

import pytest
import torch

from sparse_attn import testing
from sparse_attn.runtime.backends import chosen

EXACT = torch.tensor([1.0, 0.5, -math.inf], dtype=torch.float64)
PLAIN = EXACT + 2**-10


def test_twice_the_plain_error_and_one_step_pass():
    found = testing.assert_accurate((EXACT + 3 * 2**-10).half(), EXACT, PLAIN)
    assert found == (3 * 2**-10, 2**-10, 3 * 2**-10)


@pytest.mark.parametrize(
    ("index", "value"),
    [(0, 1 + 4 * 2**-10), (1, math.nan), (1, math.inf), (2, -6e4), (2, math.inf)],
)
def test_a_wrong_entry_is_named(index, value):
    actual = EXACT.half()
    actual[index] = value
    with pytest.raises(AssertionError, match=rf"output\[{index}\] is .* 1 of 3 entries"):
        testing.assert_accurate(actual, EXACT, PLAIN)


def test_a_broken_baseline_excuses_nothing():
    with pytest.raises(AssertionError, match="a reference is NaN"):
        testing.assert_accurate(EXACT.half(), EXACT, PLAIN * math.nan)


def test_shapes_do_not_broadcast():
    with pytest.raises(AssertionError, match="shapes"):
        testing.assert_accurate(EXACT[None], EXACT, PLAIN)


def test_an_unwritten_output_is_caught(device):
    def forgetful(x):
        return 0 * x if chosen.name == "torch" else x.new_empty(x.shape)

    with pytest.raises(AssertionError, match="is nan"):
        testing.check(forgetful, torch.ones(4, device=device))
    assert not torch.are_deterministic_algorithms_enabled()


def test_random_blocks_are_distinct_and_live(device):
    blocks = testing.random_blocks(torch.tensor([0, 33, 500], device=device), 2, 4, 16).tolist()
    assert blocks[0] == [[-1] * 4] * 2
    assert all(sorted(row[:3]) == [0, 1, 2] and row[3] == -1 for row in blocks[1])
    assert all(len(set(row) & set(range(32))) == 4 for row in blocks[2])
