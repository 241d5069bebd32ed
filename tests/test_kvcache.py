import inspect
import math

import pytest
import torch

import sparse_attn as sa
from sparse_attn.flash_attn import flash_attn_with_kvcache
from sparse_attn.testing import assert_accurate, random_qkv, references

ANGLES = torch.arange(160)[:, None] * torch.linspace(0.1, 2, 16)


def test_signature():
    tensors = "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table"
    expected = dict.fromkeys(["q", "k_cache", "v_cache"], inspect.Parameter.empty)
    expected |= dict.fromkeys(tensors.split()) | dict(
        softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
        rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False,
    )  # fmt: skip
    found = inspect.signature(flash_attn_with_kvcache).parameters
    assert [(key, each.default) for key, each in found.items()] == list(expected.items())


def turned(x, positions, interleaved):
    """The rotary embedding as a product of complex numbers."""
    pairs = x[..., :32].double()
    a, b = (pairs[..., 0::2], pairs[..., 1::2]) if interleaved else pairs.chunk(2, -1)
    z = torch.complex(a, b) * (1j * ANGLES.to(x.device)[positions][:, :, None]).exp()
    pairs = torch.view_as_real(z).flatten(-2) if interleaved else torch.cat([z.real, z.imag], -1)
    return torch.cat([pairs.to(x.dtype), x[..., 32:]], -1)


@pytest.mark.parametrize("place", ["plain", "leftpad", "batch_idx", "block_table"])
@pytest.mark.parametrize(("interleaved", "causal"), [(True, True), (False, False)])
def test_appends_rotates_and_attends(device, kernel_and_reference, place, interleaved, causal):
    q, k, v = random_qkv((2, 7, 6, 59), (2, 6, 2, 59), device=device)
    _, *caches = random_qkv((), (2, 80, 2, 59), device=device, seed=1)
    lengths, rows = torch.tensor([[70, 13], [1, 0]], dtype=torch.int32, device=device)
    positions = lengths[:, None] + torch.arange(7, device=device)
    expected = [x.clone() for x in caches]
    for x, new in zip(expected, (turned(k, positions[:, :6], interleaved), v)):
        x[0, 70:76], x[1, 13:19] = new
    layout, options = {
        "plain": (lambda x: x, {}),
        "leftpad": (lambda x: x, {"cache_leftpad": 9 * rows}),
        "batch_idx": (lambda x: x.flip(0), {"cache_batch_idx": rows}),
        "block_table": (
            lambda x: x.view(20, 8, 2, 59).flip(0),
            {"block_table": 19 - torch.arange(20, device=device).view(2, 10)},
        ),
    }[place]
    caches = [layout(x) for x in caches]

    out = flash_attn_with_kvcache(
        q, *caches, k, v, ANGLES.cos().to(device), ANGLES.sin().to(device), lengths, **options,
        causal=causal, rotary_interleaved=interleaved,
    )  # fmt: skip
    torch.testing.assert_close(caches[0], layout(expected[0]))
    assert torch.equal(caches[1], layout(expected[1])) and lengths.tolist() == [70, 13]
    q = turned(q, positions if causal else lengths[:, None], interleaved)
    rule = dict(causal=causal, lengths=lengths + 6, starts=options.get("cache_leftpad"))
    assert_accurate(out, *references(sa.attention, q, *expected, **rule))


@pytest.mark.parametrize("tokens", [3, 130])
@pytest.mark.parametrize("length", [None, 2])
def test_reads_without_appending(device, tokens, length):
    q, k, v = random_qkv((1, tokens, 2, 64), (1, 140, 1, 64), device=device)
    options = dict(softcap=4.0, alibi_slopes=q[0, 0, :, 0].abs().float(), causal=True)
    out, lse = flash_attn_with_kvcache(
        q, k, v, cache_seqlens=length, window_size=torch.tensor([50, 3]), **options,
        return_softmax_lse=True,
    )  # fmt: skip
    exact, plain = references(
        sa.attention, q, k[:, :length], v[:, :length], window=(50, 3), **options, return_lse=True
    )
    assert_accurate(out, exact[0], plain[0])
    assert_accurate(lse, *(x[1].nan_to_num(neginf=math.inf).mT for x in (exact, plain)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(cache_seqlens=None), "cache_seqlens must be given with k and v"),
        (dict(cache_seqlens=8), "cache_seqlens must be from 0 to 7, got 8"),
        (dict(cache_seqlens=torch.tensor([8])), r"cache_seqlens\[0\] must be from 0 to 7, got 8"),
        (dict(v=None), "v must be a torch.Tensor"),
        (dict(rotary_cos=ANGLES), "rotary_sin must be a torch.Tensor"),
        (dict(rotary_cos=ANGLES[:5], rotary_sin=ANGLES[:5]), "position count must be at least 9"),
        (dict(cache_batch_idx=ANGLES, block_table=ANGLES), "cache_batch_idx must be None"),
        (dict(cache_leftpad=torch.tensor([-1])), r"starts\[0\] must be from 0"),
        (
            dict(cache_batch_idx=torch.tensor([5])),
            r"cache_batch_idx\[0\] must be from 0 to 0, got 5",
        ),
        (dict(window_size=3), "window must be"),
    ],
)
def test_a_refused_call_writes_nothing(device, monkeypatch, change, message):
    monkeypatch.setenv("SPARSE_ATTN_CHECK", "1")
    q, k, v = random_qkv((1, 2, 1, 64), device=device)
    cache = q.new_zeros(1, 9, 1, 64)
    change = {key: x.to(device) if torch.is_tensor(x) else x for key, x in change.items()}
    with pytest.raises((ValueError, TypeError), match=message):
        flash_attn_with_kvcache(q, cache, cache, **dict(k=k, v=v, cache_seqlens=0) | change)
    assert not cache.any()


def test_a_cache_may_have_more_rows_than_q(device):
    q, k, v = random_qkv((2, 1, 2, 64), device=device)
    _, *caches = random_qkv((), (5, 9, 2, 64), device=device, seed=1)
    expected = [x.clone() for x in caches]
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=4)
    for x, new in zip(expected, (k, v)):
        x[:2, 4:5] = new
    assert all(map(torch.equal, caches, expected))
    assert_accurate(out, *references(sa.attention, q, *(x[:2, :5] for x in expected)))
