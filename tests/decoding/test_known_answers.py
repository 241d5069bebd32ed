"""With q = 0 and V[t] = t, the output is the mean of the positions that were attended."""

import math

import pytest
import torch

import sparse_attn as sa

NAN = math.nan
pytestmark = pytest.mark.usefixtures("kernel_and_reference")


@pytest.fixture
def attend(device):
    def run(lengths, blocks=None, capacity=128, block_size=16, poison=None, **options):
        batch = len(lengths)
        q = torch.zeros(batch, 4, 64, dtype=torch.float16, device=device)
        k = torch.ones(batch, capacity, 1, 64, dtype=torch.float16, device=device)
        v = k * torch.arange(capacity, device=device)[:, None, None]
        if poison is not None:
            k[:, poison] = v[:, poison] = math.nan
        if blocks is not None:
            blocks = torch.tensor(blocks, dtype=torch.int64, device=device).expand(batch, 1, -1)
        for name in {"starts", "block_counts", "sinks", "page_table"} & set(options):
            options[name] = torch.tensor(options[name], device=device)
        if "page_table" in options:  # one row's tokens are the pool, in pages of 10
            k, v = (x[0, :120].unflatten(0, (12, 10)) for x in (k, v))
        if "block_bias" in options:
            options["block_bias"] = q.new_tensor(options["block_bias"]).expand(batch, 4, -1)
        lengths = torch.tensor(lengths, device=device)
        out, lse = sa.decode(
            q, k, v, lengths, blocks, block_size=block_size, return_lse=True, **options
        )
        assert torch.equal(out.isnan(), lse.isnan()[..., None].expand_as(out))
        assert (out.nan_to_num(-1) == out[:, :1, :1].nan_to_num(-1)).all()
        return out[:, 0, 0].tolist(), lse[:, 0].tolist()

    return run


CASES = {
    "empty row": (dict(lengths=[16, 16, 16, 0], blocks=[0]), [7.5, 7.5, 7.5, 0]),
    "padding first": (dict(lengths=[48], blocks=[-1] * 16 + [2]), [39.5]),
    "padding between": (dict(lengths=[48], blocks=[0, -1, 2]), [23.5]),
    "block past the length": (dict(lengths=[40], blocks=[5, 0, 1]), [15.5]),
    "wraps int32 when multiplied": (dict(lengths=[48], blocks=[0, 2**28 + 2]), [7.5]),
    "wraps int64 when multiplied": (dict(lengths=[48], blocks=[0, 2**60 + 2]), [7.5]),
    "wraps int32 when cast": (dict(lengths=[48], blocks=[0, 2**32 + 2, 2 - 2**32]), [7.5]),
    "NaN past the length": (dict(lengths=[13], poison=slice(13, None)), [6]),
    "NaN in an unlisted block": (dict(lengths=[48], blocks=[2, 0], poison=slice(16, 32)), [23.5]),
    "NaN before the start": (dict(lengths=[20], starts=[5], poison=slice(5)), [12]),
    "block size 48": (dict(lengths=[100], blocks=[1], block_size=48), [71.5]),
    "block size 8": (dict(lengths=[100], blocks=[1], block_size=8), [11.5]),
    "block size 1": (dict(lengths=[100], blocks=[7, 99, 100, 2], block_size=1), [36]),
    "block size 128": (dict(lengths=[64], blocks=[0], block_size=128), [31.5]),
    "block larger than the cache": (dict(lengths=[64], blocks=[1, 0], block_size=10**8), [31.5]),
    "length past the cache": (dict(lengths=[41, 40, 2**40], capacity=40), [NAN, 19.5, NAN]),
    "negative length": (dict(lengths=[-1, 2 - 2**32, 2], blocks=[0]), [NAN, NAN, 0.5]),
    "padded with 0": (dict(lengths=[48], blocks=[0, 2, 0, 0]), [23.5]),
    "a repeat in rising order": (dict(lengths=[48], blocks=[0, 0, 2]), [23.5]),
    "a repeat after padding": (dict(lengths=[48], blocks=[0, 2, -1, 2]), [23.5]),
    "repeats far apart": (dict(lengths=[99], blocks=[7, *[2] * 600, 7, 9], block_size=1), [6]),
    "repeated blocks of 48": (dict(lengths=[99], blocks=[1, 0, 1, 1], block_size=48), [47.5]),
    "a repeat that is not counted": (
        dict(lengths=[48], blocks=[2, 2, 0], block_counts=[2]),
        [39.5],
    ),
    "blocks count from the start": (
        dict(lengths=[48, 48], starts=[3, 0], blocks=[1]),
        [26.5, 23.5],
    ),
    "junk starts": (dict(lengths=[16] * 4, starts=[-7, 2**40, 20, 1]), [NAN, NAN, 0, 8]),
    "dropped block": (dict(lengths=[32], blocks=[0, 1], block_bias=[-math.inf, 0]), [23.5]),
    "bias by block number": (dict(lengths=[32], blocks=[1, 0], block_bias=[-math.inf, 0]), [23.5]),
    "bias shorter than the row": (dict(lengths=[48], block_bias=[-math.inf]), [31.5]),
    "counted entries": (
        dict(lengths=[48] * 5, blocks=[2, 0], block_counts=[1, 2, 0, 3, -1]),
        [39.5, 23.5, 0, NAN, NAN],
    ),
    "window": (dict(lengths=[100], window=(9, 0), poison=slice(90)), [94.5]),
    "window of a list": (dict(lengths=[100], blocks=[0, 5], window=(9, 5)), [92.5]),
    "pages": (dict(lengths=[15], page_table=[[7, 2]], poison=slice(25, 70)), [57]),
    "a block across pages": (  # 58, 59, and 10 to 17
        dict(lengths=[28], page_table=[[0, 5, 1]], blocks=[1], starts=[2]),
        [22.5],
    ),
    "negative pages": (dict(lengths=[30], page_table=[[-1, 2 - 2**32, 3, 12]]), [34.5]),
    "a live page past the pool": (
        dict(lengths=[11, 11, 10], page_table=[[3, 12], [3, 2**32], [3, 12]]),
        [NAN, NAN, 34.5],
    ),
    "such a page before the window": (
        dict(lengths=[20], page_table=[[12, 3]], window=(9, 0)),
        [34.5],
    ),
    "such a page in no listed block": (
        dict(lengths=[26], page_table=[[12, 1, 2]], blocks=[1]),
        [20.5],
    ),
    "one page a row": (dict(lengths=[10, 4], page_table=[[5], [1]]), [54.5, 11.5]),
    "a sink counts once": (dict(lengths=[7], sinks=[0.0] * 4), [21 / 8]),
    "a sink of -inf": (dict(lengths=[7], sinks=[-math.inf] * 4), [3]),
}


@pytest.mark.parametrize("splits", [1, 3, 20])
@pytest.mark.parametrize(("case", "mean"), CASES.values(), ids=CASES)
def test_mean_position(attend, case, mean, splits):
    assert attend(**case, num_splits=splits)[0] == pytest.approx(mean, abs=0, rel=0, nan_ok=True)


NOTHING = {
    "only padding": dict(lengths=[48], blocks=[-1, -1, -1]),
    "empty list": dict(lengths=[48], blocks=[]),
    "empty cache": dict(lengths=[0], capacity=0),
    "all dropped": dict(lengths=[32], block_bias=[-math.inf, -math.inf]),
}


@pytest.mark.parametrize("splits", [None, 4])
@pytest.mark.parametrize("case", NOTHING.values(), ids=NOTHING)
def test_no_keys(attend, case, splits):
    assert attend(**case, num_splits=splits) == ([0], [-math.inf])


def test_lse_is_a_natural_log_and_counts_the_bias(attend):
    _, lse = attend([20], block_bias=[0, 2], num_splits=2)
    assert lse == pytest.approx([math.log(16 + 4 * math.exp(2))], rel=1e-6)


@pytest.mark.parametrize("scale", [None, 0.0])
def test_very_negative_logit(device, dtype, scale):
    ones = torch.ones(1, 1, 1, 64, dtype=dtype, device=device)
    q, lengths = 200 * ones[0].expand(1, 4, 64), torch.tensor([1], device=device)
    assert (sa.decode(q, -200 * ones, ones, lengths, scale=scale) == 1).all()


def test_softcap_levels_huge_logits(device, dtype):
    q, k = (torch.tensor(x, dtype=dtype, device=device) for x in ([[[100]]], [50, 100]))
    k, lengths = k.view(1, 2, 1, 1), torch.tensor([2], device=device)
    assert sa.decode(q, k, (k > 50).to(dtype), lengths, softcap=50.0).item() == 0.5


def test_a_softcap_does_not_hide_a_nan_key(device):
    q, k, v = sa.testing.random_qkv((1, 1, 64), (1, 9, 1, 64), device=device)
    k[0, 3] = NAN
    assert sa.decode(q, k, v, torch.tensor([9], device=device), softcap=5.0).isnan().all()


def test_a_sink_alone_is_the_lse(attend):
    assert attend([0], sinks=[1.5] * 4, num_splits=3) == ([0], [pytest.approx(1.5)])


@pytest.mark.parametrize(
    ("options", "means"),
    [({}, [0, 0, 0.5, 1]), ({"causal": False}, [1] * 4), ({"window": (0, 7)}, [0, 0, 1, 2])],
)
def test_four_queries_end_at_the_third_token(device, options, means):
    v = torch.arange(16, dtype=torch.float16, device=device).view(1, 16, 1, 1)
    out = sa.decode(0 * v[:, :4], v, v, torch.tensor([3], device=device), **options)
    assert out.flatten().tolist() == means


def test_every_fp8_number_is_read_exactly(device, dtype):
    v = torch.arange(256, device=device).byte().view(torch.float8_e4m3fn).view(2, 1, 1, 128)
    q, k = torch.ones(2, 1, 128, dtype=dtype, device=device), torch.zeros_like(v)
    out = sa.decode(q, k, v, q[:, 0, 0].int(), v_scale=0.5)
    torch.testing.assert_close(out, v[:, 0].to(dtype) / 2, rtol=0, atol=0, equal_nan=True)


def test_query_heads_read_their_key_head(device):
    q, k, _ = sa.testing.random_qkv((1, 12, 64), (1, 16, 2, 64), device=device)
    v = torch.zeros_like(k) + torch.arange(2, device=device)[:, None]
    out = sa.decode(0 * q, k, v, torch.tensor([16], device=device))
    assert out[0, :, 0].tolist() == [0] * 6 + [1] * 6


def test_empty_batch(device):
    q, k, v = sa.testing.random_qkv((0, 4, 64), (0, 16, 2, 64), value_size=32, device=device)
    out, lse = sa.decode(q, k, v, torch.zeros(0, dtype=torch.int32, device=device), return_lse=True)
    assert (out.shape, lse.shape, lse.dtype) == ((0, 4, 32), (0, 4), torch.float32)
