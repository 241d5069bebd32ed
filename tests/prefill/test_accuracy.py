import math

import pytest
import torch
from triton import cdiv

import sparse_attn as sa
from sparse_attn.gathered import plan as gathered
from sparse_attn.prefill import lists as prepared
from sparse_attn.runtime import plans
from sparse_attn.runtime.device import half_dtype
from sparse_attn.testing import check, check_gradients, random_qkv
from tests.prefill.lists import bias_for, leaves, messy_lists
from tools.targets import TARGETS

attend = sa.block_sparse_attention


def both(*args, **options):
    with torch.no_grad():
        check(attend, *args, return_lse=True, **options)
    check_gradients(attend, *args, return_lse=True, **options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", [(128, 128), (64, 64), (48, 100), (256, 32), (7, 40)], ids=str)
def test_any_block_sizes(device, each_kernel, sizes, causal):
    keys = 45 if sizes[0] == 7 else 411
    lists = messy_lists(device, (1, 1, cdiv(300, sizes[1]), 3), cdiv(keys, sizes[0]))
    qkv = leaves(device, 300, keys, size=64)
    both(*qkv, lists, block_size=sizes[0], query_block_size=sizes[1], causal=causal)


@pytest.mark.parametrize("query_block_size", [128, 5])
@pytest.mark.parametrize(("batch", "list_heads"), [(1, 1), (2, 2), (2, 4), (1, 4)])
def test_lists_that_rows_and_heads_share(device, batch, list_heads, query_block_size):
    queries = 2 * query_block_size - 3
    qkv = leaves(device, queries, 170, batch=2, heads=(4, 2), size=64)
    lists = messy_lists(device, (batch, list_heads, 2, 2), 2)
    both(*qkv, lists, block_size=128, query_block_size=query_block_size)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("heads", "sizes"),
    [
        ((4, 1), (16, 1)),
        ((16, 1), (16, 1)),
        ((3, 1), (24, 3)),
        ((2, 2), (100, 1)),
        ((2, 1), (16, 40)),
    ],
    ids=str,
)
def test_a_bias_for_each_entry(device, heads, sizes, deterministic):
    queries = 11 if sizes[1] == 1 else 47
    lists = messy_lists(device, (1, heads[1], cdiv(queries, sizes[1]), 3), cdiv(120, sizes[0]))
    options = dict(block_size=sizes[0], query_block_size=sizes[1], deterministic=deterministic)
    qkv = leaves(device, queries, 120, heads=heads)
    both(*qkv, lists, entry_bias=bias_for(lists, heads[0]), causal=True, **options)


@pytest.mark.parametrize("query_block_size", [64, 2])
def test_dtypes_head_sizes_softcap_and_sinks(device, dtype, query_block_size):
    queries = query_block_size + 5
    q, k, v = random_qkv((1, queries, 2, 40), (1, 90, 1, 40), dtype=dtype, device=device)
    qkv = [x.transpose(1, 2).requires_grad_() for x in (3 * q, k, v[..., :24])]
    lists = messy_lists(device, (1, 1, cdiv(queries, query_block_size), 3), 3, seed=1)
    sinks = torch.tensor([1.5, -2.0], device=device, requires_grad=True)
    options = dict(block_size=32, query_block_size=query_block_size, layout="bhsd")
    both(*qkv, lists, softcap=4.0, scale=0.3, sinks=sinks, **options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", [(128, 128), (16, 1), (16, 16)], ids=str)
def test_padding_may_hold_nan(device, sizes, causal):
    keys = 3 * sizes[0] + 9
    queries = 9 if sizes[1] == 1 else keys
    q, k, v = (x.detach() for x in leaves(device, queries, keys, batch=2, size=64))
    starts = torch.tensor([sizes[0] + 3, 0], device=device)
    lengths = torch.tensor([keys, 2 * sizes[0] - 5], device=device)
    tokens = torch.arange(keys, device=device)
    is_padding = (tokens < starts[:, None]) | (tokens >= lengths[:, None])
    k[is_padding] = v[is_padding] = math.nan
    if causal:
        q[tokens[:queries] + lengths[:, None] - queries < starts[:, None]] = math.nan
    lists = messy_lists(device, (2, 1, cdiv(queries, sizes[1]), 4), 3)
    options = dict(block_size=sizes[0], query_block_size=sizes[1], causal=causal)
    both(*(x.requires_grad_() for x in (q, k, v)), lists, starts=starts, lengths=lengths, **options)


@pytest.mark.parametrize("sizes", [(128, 128), (8, 1), (8, 12)], ids=str)
def test_packed_sequences(device, sizes):
    unit = sizes[0]
    cu_q, cu_k = (
        torch.tensor([0, *counts], device=device).cumsum(0)
        for counts in ((unit + 3, 0, 5), (2 * unit + 1, 4, unit))
    )
    qkv = [x[0] for x in leaves(device, int(cu_q[-1]) + 2, int(cu_k[-1]) + 3, size=64)]
    lists = messy_lists(device, (3, 1, cdiv(unit + 3, sizes[1]), 4), 2)
    both(
        *qkv, lists, block_size=unit, query_block_size=sizes[1], layout="thd", causal=True,
        cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, max_seqlen_q=unit + 3, max_seqlen_k=2 * unit + 1,
    )  # fmt: skip


@pytest.mark.parametrize("query_block_size", [128, 3])
def test_blocks_that_are_padded_one_by_one(device, query_block_size):
    q, k, v = (x.detach() for x in leaves(device, query_block_size + 4, 3 * 128, size=64))
    valid = torch.tensor([128, 0, 77], device=device)
    k[:, 128:256] = v[:, 128:256] = k[:, 256 + 77 :] = v[:, 256 + 77 :] = math.nan
    mask = torch.ones(1, 1, cdiv(q.shape[1], query_block_size), 3, dtype=torch.bool, device=device)
    options = dict(block_size=128, query_block_size=query_block_size, block_lengths=valid)
    both(*(x.requires_grad_() for x in (q, k, v)), mask, **options)


@pytest.mark.parametrize("deterministic", [False, True])
def test_many_chunks_launches_and_shares(device, monkeypatch, fresh_plans, deterministic):
    monkeypatch.setattr(prepared, "CHUNK_ENTRIES", 24)
    monkeypatch.setattr(gathered, "FORWARD_ROWS", 20)
    monkeypatch.setattr(gathered, "BACKWARD_ROWS", 20)
    monkeypatch.setattr(gathered, "PARTS_BYTES", 2 * 48 * 68)
    lists = messy_lists(device, (1, 2, 19, 3), 3)
    both(
        *leaves(device, 19, 40, heads=(4, 2)), lists, block_size=16, query_block_size=1,
        entry_bias=bias_for(lists, 4), deterministic=deterministic,
    )  # fmt: skip


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs its own settings")
@pytest.mark.parametrize("target", ["sm_75", "sm_89", "sm_90"])
@pytest.mark.parametrize("query_block_size", [64, 2])
def test_a_gpus_tiles_in_the_interpreter(monkeypatch, fresh_plans, target, query_block_size):
    monkeypatch.setattr(plans, "describe", lambda _: TARGETS[target].device)
    lists = messy_lists("cpu", (1, 1, 2, 3), 2, seed=2)
    qkv = leaves("cpu", 2 * query_block_size - 1, 150, size=72)
    with sa.backend("triton"):
        both(*qkv, lists, block_size=64, query_block_size=query_block_size, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "sizes"),
    [((8, 2), (128, 128)), ((3, 3), (64, 64)), ((32, 2), (64, 1)), ((8, 2), (64, 1))],
    ids=str,
)
def test_a_long_prompt(device, heads, sizes):
    qkv = leaves(device, 6001, heads=heads, size=128, dtype=half_dtype(device))
    lists = messy_lists(device, (1, heads[1], cdiv(6001, sizes[1]), 16), cdiv(6001, sizes[0]))
    both(*qkv, lists, block_size=sizes[0], query_block_size=sizes[1], causal=True)


@pytest.fixture
def on_hopper(hopper):
    with sa.backend("hopper"):
        yield


@pytest.mark.gpu
@pytest.mark.usefixtures("on_hopper")
class TestBlocksOf64OnHopper:
    """Programs with one consumer warpgroup."""

    @pytest.mark.parametrize("causal", [False, True])
    @pytest.mark.parametrize(
        ("heads", "list_heads", "size", "dtype"),
        [
            ((8, 8), 8, 128, torch.bfloat16),
            ((8, 2), 2, 128, torch.bfloat16),
            ((8, 2), 8, 128, torch.float16),
            ((8, 2), 1, 64, torch.float16),
        ],
        ids=str,
    )
    def test_several_tiles_for_each_program(self, device, heads, list_heads, size, dtype, causal):
        """Lists have from 0 to 9 blocks, so tiles begin at every stage and phase."""
        qkv = leaves(device, 3001, 3100, batch=2, heads=heads, size=size, dtype=dtype)
        lists = messy_lists(device, (2, list_heads, cdiv(3001, 64), 9), cdiv(3100, 64))
        counts = messy_lists(device, (*lists.shape[:3], 1), 9, seed=1)
        lists[(torch.arange(9, device=device) >= counts) | (lists == 5)] = -1  # block 5 is unseen
        both(*qkv, lists, block_size=64, causal=causal)

    @pytest.mark.parametrize("causal", [False, True])
    def test_padding(self, device, causal):
        test_padding_may_hold_nan(device, (64, 64), causal)

    def test_packed_sequences(self, device):
        test_packed_sequences(device, (64, 64))

    def test_blocks_that_are_padded_one_by_one(self, device):
        q, k, v = (x.detach() for x in leaves(device, 200, 4 * 64, heads=(2, 2), size=128))
        valid = torch.tensor([64, 0, 1, 37], device=device)
        is_padding = (torch.arange(64, device=device) >= valid[:, None]).flatten()
        k[:, is_padding] = v[:, is_padding] = math.nan
        mask = torch.ones(1, 1, 4, 4, dtype=torch.bool, device=device)
        both(*(x.requires_grad_() for x in (q, k, v)), mask, block_size=64, block_lengths=valid)

    @pytest.mark.parametrize(("size", "value_size"), [(128, 64), (64, 128)])
    def test_values_of_another_size(self, device, size, value_size):
        qkv = leaves(device, 300, size=size, value_size=value_size)
        both(*qkv, messy_lists(device, (1, 1, 5, 4), 5), block_size=64)
