import inspect
import math

import pytest
import torch

import sparse_attn as sa
from sparse_attn import flash_attn as fa
from sparse_attn.testing import assert_accurate, random_qkv, references

OPTIONS = dict(
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    alibi_slopes=None, deterministic=False, return_attn_probs=False,
)  # fmt: skip
PACKING = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
LEADING = {
    "flash_attn_func": "q k v",
    "flash_attn_kvpacked_func": "q kv",
    "flash_attn_qkvpacked_func": "qkv",
    "flash_attn_varlen_func": "q k v " + PACKING,
    "flash_attn_varlen_kvpacked_func": "q kv " + PACKING,
    "flash_attn_varlen_qkvpacked_func": "qkv cu_seqlens max_seqlen",
}


@pytest.mark.parametrize("name", LEADING)
def test_signature(name):
    expected = dict.fromkeys(LEADING[name].split(), inspect.Parameter.empty) | OPTIONS
    expected |= {"block_table": None} if name == "flash_attn_varlen_func" else {}
    found = inspect.signature(getattr(fa, name)).parameters
    assert [(key, each.default) for key, each in found.items()] == list(expected.items())


@pytest.mark.parametrize("name", LEADING)
def test_equals_attention_with_gradients_in_the_packed_tensor(device, name):
    varlen, cu = "varlen" in name, torch.tensor([0, 70, 90], dtype=torch.int32, device=device)
    qkv = random_qkv((90, 3, 2, 64) if varlen else (1, 90, 3, 2, 64), device=device)[0]
    q, k, v = qkv.requires_grad_().unbind(-3)
    given = dict(q=q, k=k, v=v, kv=qkv[..., 1:, :, :], qkv=qkv, cu_seqlens=cu, max_seqlen=70)
    packing = dict(cu_seqlens_q=cu, cu_seqlens_k=cu, max_seqlen_q=70, max_seqlen_k=70)
    leading = [(given | packing)[key] for key in LEADING[name].split()]
    slopes = torch.tensor([0.1, 0.2], device=device)

    torch.manual_seed(0)
    out = getattr(fa, name)(*leading, 0.1, 0.3, True, torch.tensor([20, 9]), 5.0, slopes)
    torch.manual_seed(0)
    expected = sa.attention(
        q, k, v, dropout_p=0.1, scale=0.3, window=(20, 0), softcap=5.0, alibi_slopes=slopes,
        **dict(layout="thd", **packing) if varlen else {},
    )  # fmt: skip
    assert torch.equal(out, expected)
    assert torch.equal(*(torch.autograd.grad(x, qkv, q)[0] for x in (out, expected)))
    if "qkvpacked" in name:  # nothing stands between the kernel's gradient and the tensor
        assert out.grad_fn.next_functions[0][0].variable is qkv


def test_lse_is_heads_first_and_positive_infinity_with_no_key(device):
    q, k, v = random_qkv((1, 3, 2, 64), (1, 2, 2, 64), device=device)
    _, lse, weights = fa.flash_attn_func(0 * q, k, v, causal=True, return_attn_probs=True)
    assert lse.tolist() == [[pytest.approx([math.inf, 0, math.log(2)])] * 2]
    assert weights.numel() == 0


@pytest.mark.parametrize("varlen", [False, True])
def test_the_returned_weights_are_those_that_the_kernel_used(device, varlen):
    q, k, v = random_qkv((2, 70, 2, 64), device=device)
    q, options = 5 * q, dict(dropout_p=0.25, causal=True, return_attn_probs=True)
    if varlen:
        cu, flat = torch.tensor([0, 70, 140], device=device), [x.flatten(0, 1) for x in (q, k, v)]
        out, lse, signed = fa.flash_attn_varlen_func(*flat, cu, cu, 70, 70, **options)
        assert lse.shape == (2, 140)
    else:
        out, _, signed = fa.flash_attn_func(q, k, v, **options)
    assert signed.shape == (2, 2, 128, 128)
    signed = signed[..., :70, :70].float()
    assert (signed.abs().amax(-1) == 1).all()
    assert (signed < 0).sum().item() == pytest.approx(0.25 * 4 * 70 * 71 / 2, rel=0.08)
    weights = signed.clamp(min=0) / signed.abs().sum(-1, keepdim=True) / 0.75
    expected = torch.einsum("bhij,bjhd->bihd", weights, v.float())
    torch.testing.assert_close(out.view_as(q).float(), expected, atol=2**-7, rtol=0)


def test_bad_arguments(device):
    q = random_qkv((5, 2, 64), device=device)[0]
    with pytest.raises(ValueError, match=r"qkv must have shape \[B, S, qkv=3, H, D\]"):
        fa.flash_attn_qkvpacked_func(q)
    with pytest.raises(ValueError, match=r"k must have shape \[pages, page size, Hk, D\]"):
        fa.flash_attn_varlen_func(q, q, q, None, None, 5, 5, block_table=q)


@pytest.fixture
def paged(device):
    """Three sequences of 20, 0 and 33 keys, on pages and packed."""
    q, k, v = random_qkv((9, 2, 64), (6, 16, 2, 64), device=device)
    pages = torch.tensor([[4, 1, -1], [9, 9, 9], [0, 5, 2]], device=device)
    cu_q, cu_k = (torch.tensor(x, device=device).int() for x in ([0, 4, 5, 9], [0, 20, 20, 53]))
    k[3] = k[1, 4:] = k[2, 1:] = math.nan
    packed = [torch.cat([x[4], x[1, :4], x[0], x[5], x[2, :1]]) for x in (k, v)]
    expected = fa.flash_attn_varlen_func(q, *packed, cu_q, cu_k, 4, 33, causal=True)
    return (q, k, v, cu_q, cu_k, 4), pages, expected


def traced(call):
    torch.compiler.reset()
    return torch.compile(call, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("max_seqlen_k", [33, 16, 0])
def test_paged_keys_equal_packed_keys(paged, max_seqlen_k):
    args, pages, expected = paged
    out = fa.flash_attn_varlen_func(*args, max_seqlen_k, causal=True, block_table=pages)
    assert torch.equal(out, expected)


def test_a_page_past_the_pool_is_loud(paged):
    (args, pages, expected), compiled = paged, traced(fa.flash_attn_varlen_func)
    assert torch.equal(compiled(*args, 33, causal=True, block_table=pages), expected)
    too_short = compiled(*args, 16, causal=True, block_table=pages)
    pages[2, 1] = 6
    for out in (too_short, compiled(*args, 33, causal=True, block_table=pages)):
        assert torch.equal(out[:5], expected[:5]) and out[5:].isnan().all()
    with pytest.raises(RuntimeError, match=r"block_table\[2\] must have a page below 6"):
        fa.flash_attn_varlen_func(*args, 33, block_table=pages)


@pytest.mark.parametrize("wrap", [lambda call: call, traced], ids=["eager", "compiled"])
def test_a_negative_page_is_a_hole_as_in_decode(paged, wrap):
    (q, k, v, *rest), pages, _ = paged
    pages[2, 0], k[0] = -1, math.nan
    slopes = torch.tensor([0.1, 0.2], device=q.device)
    options = dict(causal=True, alibi_slopes=slopes)
    out = wrap(fa.flash_attn_varlen_func)(q, k, v, *rest, 33, **options, block_table=pages)
    row = q[None, 5:], k, v, rest[1].diff()[2:]
    assert_accurate(out[None, 5:], *references(sa.decode, *row, **options, page_table=pages[2:]))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (dict(softcap=-1.0), {}),
        (dict(window_size=(-5, 2)), dict(window=(-1, 2))),
        (dict(window_size=(1, -2)), dict(window=(1, -1))),
        (dict(window_size=(4, 4)), {}),
        (dict(window_size=(3, 3)), dict(window=(3, 3))),
    ],
    ids=str,
)
def test_options_that_flash_attn_turns_off(device, given, meant):
    q, k, v = random_qkv((1, 12, 1, 64), (1, 4, 1, 64), device=device)
    cu_q, cu_k = torch.tensor([[0, 12], [0, 4]], device=device)
    for out in (
        fa.flash_attn_func(q, k, v, **given),
        fa.flash_attn_varlen_func(q[0], k[0], v[0], cu_q, cu_k, 12, 4, **given)[None],
        fa.flash_attn_with_kvcache(q, k, v, **given),
    ):
        assert_accurate(out, *references(sa.attention, q, k, v, **meant))


def test_shards_merge_when_one_is_empty(device, kernel_and_reference):
    q, k, v = random_qkv((1, 3, 2, 64), (1, 9, 2, 64), device=device)
    q.requires_grad_()
    shards = [fa.flash_attn_func(q, k[:, :n], v[:, :n], return_attn_probs=True) for n in (0, 9)]
    out, lse = sa.merge_states([x[0] for x in shards], [x[1].mT for x in shards])
    assert torch.equal(out, shards[1][0]) and torch.equal(lse, shards[1][1].mT)
    merged, alone = (torch.autograd.grad(x, q, v[:, :3], True)[0] for x in (out, shards[1][0]))
    assert torch.equal(merged, alone)


def test_the_longest_sequence_may_be_read_inside_a_graph(device):
    def attend(qkv, cu):
        return fa.flash_attn_varlen_qkvpacked_func(qkv, cu, cu.diff().max().item(), causal=True)

    args = random_qkv((30, 3, 2, 64), device=device)[0], torch.tensor([0, 9, 30], device=device)
    assert torch.equal(traced(attend)(*args), attend(*args))
