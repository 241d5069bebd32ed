"""Block lists as the Hopper kernels read them, checked where Gluon cannot run."""

import pytest
import torch
import triton
import triton.language as tl

from sparse_attn.ops.attention_checks import checked_attention
from sparse_attn.ops.block_sparse import list_call, prepare_blocks
from sparse_attn.patterns.block_list_plan import list_attention
from sparse_attn.reference.block_sparse import Listing
from sparse_attn.runtime import launch
from sparse_attn.tiled.hopper import support
from sparse_attn.tiled.pattern import Blocks
from tests.prefill.lists import messy_lists
from tools.launches import list_launches
from tools.targets import TARGETS

H100 = TARGETS["sm_90"].device
QUERIES, KEYS = 150, 215
CASES = {
    "plain": {},
    "causal": dict(causal=True),
    "padded": dict(causal=True, starts=[70], lengths=[201]),
    "packed": dict(causal=True, cu_seqlens_q=[0, 67, 67, 149], cu_seqlens_k=[0, 130, 134, 212]),
    "padded blocks": dict(block_lengths=[64, 0, 9, 20]),
}


@triton.jit
def copied(work, cursor, tokens, faults, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    """The tokens that TMA brings. It must bring the valid ones and no other, from the tensor."""
    lanes = tl.arange(0, CONFIG.BLOCK_N)
    origin, offset = CONFIG.pattern.coords(work, cursor, SEGMENT, CONFIG)
    columns, is_read = origin + offset + lanes, offset + lanes >= 0
    own, valid = CONFIG.pattern.columns(work, cursor, lanes, SEGMENT, CONFIG)
    is_stray = (columns != own) | (origin < 0) | (columns >= tokens)
    tl.atomic_add(faults, tl.sum(((is_read != valid) | (is_read & is_stray)).to(tl.int32)))
    return columns


@triton.jit
def count_pairs(pairs, sizes, faults, problem, MEMBERS: tl.constexpr, CONFIG: tl.constexpr):
    """Add 1 to pairs[query head, row, column] for each weight that a Hopper kernel would make."""
    rows, columns = tl.arange(0, CONFIG.BLOCK_M)[:, None], tl.arange(0, CONFIG.BLOCK_N)[None, :]
    for member in range(MEMBERS):
        work = CONFIG.pattern.tile(problem, tl.program_id(0), member, CONFIG)
        row_tokens, is_seen, _ = CONFIG.pattern.rows(work, rows, CONFIG)
        starts = pairs + ((work.head * MEMBERS + member) * sizes[0] + row_tokens) * sizes[1]
        for SEGMENT in tl.static_range(2):
            steps, cursor = CONFIG.pattern.begin(work, SEGMENT, CONFIG)
            for _step in range(steps):
                tokens = copied(work, cursor, sizes[1], faults, SEGMENT, CONFIG)
                visible = is_seen & (columns >= 0)
                if not CONFIG.pattern.is_full(work, cursor, SEGMENT, CONFIG):
                    visible &= CONFIG.pattern.mask(work, cursor, rows, columns, SEGMENT, CONFIG)
                tl.atomic_add(starts + tokens[None, :], 1, mask=visible)
                cursor = CONFIG.pattern.advance(work, cursor, SEGMENT, CONFIG)


def expected_pairs(lists, sizes, case):
    """[query head, query, key], from the definition of the call."""
    pairs = torch.zeros(lists.shape[1], QUERIES, KEYS, dtype=torch.int32)
    cu_q, cu_k = case.get("cu_seqlens_q", [0, QUERIES]), case.get("cu_seqlens_k", [0, KEYS])
    for row, own in enumerate(lists.cpu()):
        queries, start = torch.arange(cu_q[row + 1] - cu_q[row]), case.get("starts", [0])[0]
        end = case.get("lengths", [cu_k[row + 1] - cu_k[row]])[0]
        keys = torch.arange(start, end)
        blocks, places = (keys - start) // sizes[0], (keys - start) % sizes[0]
        visible = (own[:, queries // sizes[1], :, None] == blocks).any(2)
        if case.get("causal"):
            visible &= keys <= queries[:, None] + end - len(queries)
        if "block_lengths" in case:
            visible &= places < torch.tensor(case["block_lengths"])[blocks]
        pairs[:, cu_q[row] + queries[:, None], cu_k[row] + keys] = visible.int()
    return pairs


def attention_of(lists, sizes, case):
    options = {
        name: lists.new_tensor(x, dtype=torch.int32) if isinstance(x, list) else x
        for name, x in case.items()
    }
    listing = Listing(lists, *sizes, None, options.pop("block_lengths", None))
    q, k = (lists.new_empty(1, *x, 64, dtype=torch.float16) for x in ((QUERIES, 2), (KEYS, 1)))
    if "cu_seqlens_q" in case:
        q, k = q[0], k[0]
        options |= dict(layout="thd", max_seqlen_q=QUERIES, max_seqlen_k=KEYS)
    prepared = prepare_blocks(lists, block_size=sizes[0], query_block_size=sizes[1])
    return list_attention(list_call(checked_attention(q, k, k, **options), prepared, listing, True))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("sizes", "name"),
    [*(((64, 64), name) for name in CASES), ((48, 100), "padded"), ((128, 32), "causal")],
    ids=str,
)
def test_one_warpgroup_meets_each_listed_pair_once(device, sizes, name, is_transposed):
    shape = 3 if name == "packed" else 1, 2, triton.cdiv(QUERIES, sizes[1]), 4
    lists = messy_lists(device, shape, triton.cdiv(KEYS, sizes[0]))
    lists[0, 1, 1] = -1  # a tile with no steps
    attention = attention_of(lists, sizes, CASES[name])
    assert attention.warpgroups == 1
    tiling, config = attention.lay_out(Blocks(support.ROWS, support.ROWS, is_transposed, True))

    expected = expected_pairs(lists, sizes, CASES[name])
    expected = expected.mT.contiguous() if is_transposed else expected
    pairs, faults = torch.zeros_like(expected, device=device), lists.new_zeros(1).int()
    members = config.group if is_transposed else 1
    args = pairs, tuple(expected.shape[1:]), faults, tiling.problem, members, config
    launch.run([launch.Launch(count_pairs, tiling.tiles, args, {})], pairs.device)
    assert expected.any() and torch.equal(pairs.cpu(), expected) and faults.item() == 0


@pytest.mark.skipif(not support.has_pipeline(H100), reason="needs a Triton with our Gluon")
@pytest.mark.parametrize(
    ("backend", "sizes", "rows"),
    [
        ("fastest", (128, 128), 128),
        ("fastest", (64, 64), 64),
        ("fastest", (128, 64), 64),
        ("fastest", (128, 32), None),
        ("hopper", (128, 128), 128),
        ("hopper", (64, 64), 64),
        ("hopper", (128, 64), 64),
        ("hopper", (128, 32), 64),
    ],
    ids=str,
)
def test_blocks_under_64_reach_the_pipeline_only_when_it_is_forced(backend, sizes, rows):
    launches = list_launches(H100, backend, torch.bfloat16, 128, sizes)
    found = [x.args[-1].BLOCK_M for x in launches if x.kernel.__name__.endswith("_hopper")]
    assert found == ([rows, rows] if rows else [])
