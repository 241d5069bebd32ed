import pytest
import torch

import sparse_attn as sa
from sparse_attn.core.dropout import Dropout
from sparse_attn.reference.dense import keep_mask


def kept(device, probability=0.5):
    """With equal weights and V the identity, the output is the mask, over 64 * (1 - p)."""
    v = torch.eye(64, device=device).half()[None, :, None].expand(2, 64, 2, 64)
    out = sa.attention(0 * v, v, v, dropout_p=probability)
    assert out.unique().tolist() == pytest.approx([0, 1 / 64 / (1 - probability)], rel=1e-3)
    return out > 0


@pytest.mark.usefixtures("kernel_and_reference")
def test_calls_differ_and_a_seed_repeats_them(device):
    torch.manual_seed(1)
    first, second = kept(device), kept(device)
    torch.manual_seed(1)
    assert torch.equal(kept(device), first)
    assert (first != second).float().mean().item() == pytest.approx(0.5, abs=0.02)


def test_the_rate_and_independence_along_every_axis(device):
    torch.manual_seed(0)
    mask = kept(device, 0.25)
    assert mask.float().mean().item() == pytest.approx(0.75, abs=0.02)
    for axis in range(4):
        both = mask & mask.roll(1, axis)
        assert both.float().mean().item() == pytest.approx(0.75**2, abs=0.02)


def test_philox_gives_its_published_words():
    # Philox4x32-10 of a zero key and counter, from the known answers of Random123.
    for key, word in enumerate([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]):
        zero = torch.zeros(1, dtype=torch.int64)
        draws = [Dropout(zero, (word >> 8) + above, 1.0) for above in (0, 1)]
        assert [keep_mask(each, zero, zero, zero, zero + key).item() for each in draws] == [
            True,
            False,
        ]


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_anew(device):
    v = torch.eye(64, device=device).half()[None, :, None]
    sa.attention(v, v, v, dropout_p=0.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = sa.attention(v, v, v, dropout_p=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)
