import functools
import itertools
import math

import pytest
import torch

import sparse_attn as sa
from sparse_attn.bench.contest import with_peak_bytes
from sparse_attn.testing import check, check_gradients, random_qkv


def inputs(device, queries=111, keys=203, batch=1, heads=(2, 1), size=64, **options):
    shapes = (batch, queries, heads[0], size), (batch, keys, heads[1], size)
    return random_qkv(*shapes, device=device, **options)


def both_ways(*qkv, **options):
    qkv = [x.requires_grad_() for x in qkv]
    check(sa.attention, *qkv, **options, return_lse=True)
    check_gradients(sa.attention, *qkv, **options, return_lse=True)


def packing(device, q_sizes, k_sizes):
    cu = [torch.tensor([0, *itertools.accumulate(x)], device=device) for x in (q_sizes, k_sizes)]
    longest = dict(max_seqlen_q=max(q_sizes), max_seqlen_k=max(k_sizes))
    return dict(layout="thd", cu_seqlens_q=cu[0].int(), cu_seqlens_k=cu[1], **longest)


@pytest.mark.parametrize(("queries", "keys"), [(111, 300), (300, 63), (256, 256), (129, 1)])
@pytest.mark.parametrize("window", [None, (-1, 0), (17, 3), (200, 70), (5, -1)], ids=str)
def test_bands(device, each_kernel, queries, keys, window):
    both_ways(*inputs(device, queries, keys, heads=(1, 1)), window=window)


@pytest.mark.parametrize("side", [125, 126, 127, 128])
def test_a_window_whose_edge_is_beside_a_step_edge(device, each_kernel, side):
    both_ways(*inputs(device, 256, 256, heads=(1, 1)), window=(side, side))


def test_channels_that_are_not_contiguous(device):
    both_ways(*[x.repeat_interleave(2, 3)[..., ::2] for x in inputs(device, 20, 30)])


@pytest.mark.parametrize(("size", "value_size"), [(128, 128), (128, 64)])
def test_common_head_sizes(device, each_kernel, size, value_size):
    both_ways(*inputs(device, size=size, value_size=value_size, dtype=torch.bfloat16), causal=True)


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(size, torch.float16) for size in (8, 59, 72, 96, 160)]
    + [(256, torch.bfloat16), (59, torch.float32), (256, torch.float32)],
    ids=str,
)
def test_head_sizes_sliced_from_nan(device, size, dtype):
    qkv = inputs(device, size=size, dtype=dtype)
    both_ways(*[x.new_full((*x.shape[:-1], 272), math.nan)[..., :size].copy_(x) for x in qkv])


@pytest.mark.parametrize(("width", "channels"), [(72, slice(1, 65)), (65, slice(64))], ids=str)
def test_views_that_tma_cannot_take(device, width, channels):
    qkv = inputs(device, heads=(1, 1))
    both_ways(*[x.new_full((*x.shape[:-1], width), math.nan)[..., channels].copy_(x) for x in qkv])


def test_heads_first_and_groups_of_seven(device, each_kernel):
    qkv = inputs(device, 70, 63, batch=2, heads=(7, 1))
    both_ways(*[x.transpose(1, 2).contiguous() for x in qkv], layout="bhsd", causal=True)


@pytest.mark.parametrize("window", [None, (-1, 0), (40, 0)], ids=str)
def test_padding_may_hold_nan(device, each_kernel, window):
    q, k, v = inputs(device, 70, 300, batch=3, heads=(1, 1))
    starts, lengths = [0, 131, 7], [290, 170, 7]
    for row, (start, length) in enumerate(zip(starts, lengths)):
        unseen = start if window != (40, 0) else max(start, length - 70 - 40)
        k[row, :unseen] = v[row, :unseen] = k[row, length:] = v[row, length:] = math.nan
    starts, lengths = torch.tensor([starts, lengths], device=device)
    both_ways(q, k, v, starts=starts, lengths=lengths, window=window)


@pytest.mark.parametrize(
    ("q_sizes", "k_sizes", "heads"),
    [([0, 1, 0, 1], [0, 3, 0, 5], (9, 3)), ([130, 0, 5, 128, 70], [63, 9, 0, 260, 70], (2, 1))],
    ids=["tiny", "uneven"],
)
@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(device, each_kernel, q_sizes, k_sizes, heads, causal):
    qkv = [x[0] for x in inputs(device, sum(q_sizes), sum(k_sizes), heads=heads)]
    both_ways(*qkv, **packing(device, q_sizes, k_sizes), causal=causal)


@pytest.mark.parametrize(
    "shape", [(2, 2, 70, 90), (70, 90), (2, 1, 1, 90), (2, 1, 90), (2, 2, 70, 1), ()], ids=str
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_bias_and_its_gradient(device, shape, deterministic):
    bias = 2 * random_qkv(shape, dtype=torch.float32, device=device, seed=3)[0]
    if len(shape) > 1:
        bias[..., 1::7] = -math.inf
    qkv = inputs(device, 70, 90, batch=2, heads=(2, 2))
    lengths = torch.tensor([90, 50], device=device)
    options = dict(lengths=lengths, causal=True, deterministic=deterministic)
    both_ways(*qkv, bias=bias.requires_grad_(), **options)


@pytest.mark.filterwarnings("ignore:overflow encountered")  # NumPy's, in the interpreter
@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.float32).min])
def test_a_finite_stand_in_for_a_mask_gives_no_nan(device, hidden):
    qkv = [x.requires_grad_() for x in inputs(device, 70, 90, batch=2, heads=(2, 2))]
    bias = torch.full((70, 90), hidden, device=device).triu()  # hides all of row 0
    out = sa.attention(*qkv, bias=bias)
    grads = torch.autograd.grad(out[:, 0].sum(), qkv)
    assert all(x.isfinite().all() for x in (out, *grads))
    assert grads[2].sum(1).max() <= 1.01  # a row's weights add up to 1, or it is hidden
    with sa.backend("torch"):
        assert (out[:, 0] == 0).all() == (sa.attention(*qkv, bias=bias)[:, 0] == 0).all()


@pytest.mark.parametrize(("gain", "softcap"), [(1, 20.0), (8, 20.0), (1, 1e9)])
def test_softcap(device, each_kernel, gain, softcap):
    q, k, v = inputs(device)
    both_ways(gain * q, gain * k, v, softcap=softcap, causal=True)


def test_every_option_at_once(device, dtype):
    slopes = torch.tensor([[0.3, 0.01], [0.02, 0.1]], device=device)
    bias = random_qkv((2, 1, 111, 140), dtype=dtype, device=device, seed=3)[0].requires_grad_()
    starts, lengths = torch.tensor([[5, 0], [140, 99]], device=device)
    both_ways(
        *inputs(device, keys=140, batch=2, dtype=dtype), window=(90, 20), scale=0.2, bias=bias,
        alibi_slopes=slopes, softcap=15.0, dropout_p=0.2, starts=starts, lengths=lengths,
    )  # fmt: skip


def test_packed_with_alibi_and_dropout(device):
    qkv = [x[0] for x in inputs(device, 140, 150)]
    slopes = torch.tensor([0.3, 0.01], device=device)
    both_ways(*qkv, **packing(device, [7, 133], [81, 69]), alibi_slopes=slopes, dropout_p=0.3)


@pytest.mark.parametrize("gain", [8, 32])
def test_large_logits(device, dtype, gain):
    q, k, v = inputs(device, dtype=dtype)
    both_ways(gain * q, gain * k, v, causal=True)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_any_scale(device, each_kernel, scale):
    both_ways(*inputs(device), scale=scale, causal=True)


def test_merged_halves_train_as_the_whole(device):
    def halves(q, k, v):
        parts = [
            sa.attention(q, k[:, s], v[:, s], return_lse=True) for s in (slice(80), slice(80, None))
        ]
        return sa.merge_states(*zip(*parts))[0]

    qkv = [x.requires_grad_() for x in inputs(device, size=59, dtype=torch.float32)]
    merged, whole = (torch.autograd.grad(f(*qkv), qkv, qkv[0]) for f in (halves, sa.attention))
    torch.testing.assert_close(merged, whole)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, (-1, 0), (1000, 300)], ids=str)
def test_long_sequences(device, each_kernel, window):
    both_ways(*inputs(device, 4001, 5003, 3, (4, 2), 128, dtype=torch.bfloat16), window=window)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(device, each_kernel):
    def results(x):
        out = sa.attention(x.requires_grad_(), x, x, causal=True, deterministic=True)
        return out, torch.autograd.grad(out, x, out)[0]

    q = inputs(device, 300, batch=3, heads=(1, 1))[0]
    far = q.new_empty(2**32).as_strided(q.shape, (2**30, 2**21, 64, 1)).copy_(q)
    assert all(map(torch.equal, results(far), results(q)))


@pytest.mark.gpu
def test_hopper_gradients_past_two_to_the_31(device, hopper):
    q = inputs(device, 300, batch=3, heads=(1, 1))[0]
    far = q.new_empty(2**32).as_strided(q.shape, (2**30, 2**21, 64, 1)).copy_(q).requires_grad_()
    with sa.backend("hopper"):
        check_gradients(sa.attention, far, far.detach().requires_grad_(), far.detach(), causal=True)


def test_more_hopper_jobs_than_multiprocessors(device, hopper):
    """Each persistent program takes many jobs, of one step and of several, some with no keys."""
    q_sizes, k_sizes = 12 * [130, 1, 260, 5], 12 * [63, 400, 0, 129]
    qkv = [x[0] for x in inputs(device, sum(q_sizes), sum(k_sizes), heads=(4, 2))]
    with sa.backend("hopper"):
        both_ways(*qkv, **packing(device, q_sizes, k_sizes), causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("bias_shape", [None, (1, 1, 1024, 1024), (1024,)], ids=str)
def test_gradients_repeat_their_bits(device, bias_shape):
    leaves = [*inputs(device, 1024, 1024, 4, (4, 2))]
    leaves += [torch.randn(bias_shape, device=device)] if bias_shape else []
    q, k, v, *bias = [x.requires_grad_() for x in leaves]
    out = sa.attention(q, k, v, bias=bias[0] if bias else None, deterministic=True)
    first, *others = [torch.autograd.grad(out, leaves, q, retain_graph=True) for _ in range(20)]
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
def test_memory_is_linear_in_length(device, dropout_p):
    def both_passes(qkv, **options):
        return torch.autograd.grad(sa.attention(*qkv, **options), qkv, qkv[0])

    modes = (False, None), (True, None), (True, (999, 0))
    for tokens, (deterministic, window) in itertools.product((2048, 16_384), modes):
        is_portable = dropout_p or window  # fixed bits with a left window take those kernels too
        most = 4.2 if is_portable else 6.3  # out, 3 grads, and Hopper's dQ in fp32
        qkv = [x.requires_grad_() for x in inputs(device, tokens, tokens, heads=(1, 1))]
        options = dict(dropout_p=dropout_p, deterministic=deterministic, window=window)
        _, peak = with_peak_bytes(functools.partial(both_passes, qkv, **options))
        assert peak < most * qkv[0].nbytes
