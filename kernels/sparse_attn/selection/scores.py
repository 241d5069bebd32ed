"""The kernels that score every valid block of a row, from its summary and the newest queries."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.calls import ScoreCall
from sparse_attn.core.numerics import as_mask, column_sums, round_to, row_products
from sparse_attn.core.paging import is_bad_row, valid_tokens
from sparse_attn.core.pdl import pdl_options, pdl_wait
from sparse_attn.core.softmax import LOG2_E, NEG_INF, empty_state, softmax_weights
from sparse_attn.core.tensors import entry, load_rows, table, view
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch, do_not_specialize
from sparse_attn.runtime.settings import size_class
from sparse_attn.selection.summaries import PARTS, first_stale_block

CHUNK_BYTES = 32 * 1024  # of summaries, for one program
POOLED_ROWS = 16  # query heads in one product
VOTES = 8192  # logits that the voting kernel holds at once


class ScoreConfig(NamedTuple):
    size: int
    group: int
    rows: int  # heads for one program; the whole group, except in a product
    block_size: int
    chunk: int  # blocks for one program, or for one step
    widens: bool  # means go to fp32, because rounding the queries to their dtype could lose bits
    uses_pdl: bool


@triton.jit
def valid_blocks(lengths, starts, batch, blocks, BLOCK_SIZE: tl.constexpr):
    """How many blocks hold a valid token; the row's start and length; and whether it is bad.

    A row that does not fit in `blocks` blocks is bad, and has no tokens.
    """
    start, length = valid_tokens(lengths, starts, batch, 2**30)
    is_bad = is_bad_row(lengths, starts, batch, 2**30) | (tl.cdiv(length, BLOCK_SIZE) > blocks)
    length = tl.where(is_bad, 0, length)
    return tl.cdiv(length, BLOCK_SIZE), start, length, is_bad


@triton.jit
def mean_queries(q, batch, key_head, tile, tokens, CONFIG: tl.constexpr):
    """[rows, D] in fp32: each head of the group, averaged over the new tokens."""
    member = tile * CONFIG.rows + tl.arange(0, CONFIG.rows)
    heads, valid = key_head * CONFIG.group + member, member < CONFIG.group
    total = load_rows(q, batch, heads, 0, valid, CONFIG.size).to(tl.float32)
    for token in range(1, tokens):
        total += load_rows(q, batch, heads, token, valid, CONFIG.size).to(tl.float32)
    return total / tokens, heads, valid


@triton.jit
def upper_bounds(query, lows, highs):
    """[blocks]: the most that query·k can be for a k between a block's low and high."""
    corners = tl.where(query >= 0, highs, lows).to(tl.float32)
    return tl.sum(query * corners, 1)


@triton.jit
def score_summaries(
    q, lows, highs, covered, out, lengths, starts, scale, key_heads, tokens, blocks,
    CONFIG: tl.constexpr, first_program,
):  # fmt: skip
    """Bounds for a key head; or with no `highs`, each query head's logits for the means."""
    TILES: tl.constexpr = (CONFIG.group + CONFIG.rows - 1) // CONFIG.rows
    program = tl.program_id(0) - first_program
    tile, program = program % TILES, program // TILES
    key_head, program = program % key_heads, program // key_heads
    chunks = tl.cdiv(blocks, CONFIG.chunk)
    batch, numbers = program // chunks, program % chunks * CONFIG.chunk + tl.arange(0, CONFIG.chunk)
    pdl_wait(CONFIG.uses_pdl)
    count, start, length, is_bad = valid_blocks(lengths, starts, batch, blocks, CONFIG.block_size)
    valid = numbers < first_stale_block(covered, batch, key_head, start, length, CONFIG.block_size)
    is_unknown = (numbers < count) | as_mask(is_bad)  # as against empty
    unscored = tl.where(is_unknown, float("nan"), NEG_INF)
    low = load_rows(lows, batch, key_head, numbers, valid, CONFIG.size)
    if highs is not None:
        high = load_rows(highs, batch, key_head, numbers, valid, CONFIG.size)
    queries, heads, is_member = mean_queries(q, batch, key_head, tile, tokens, CONFIG)
    if highs is None:
        if CONFIG.widens:
            low = low.to(tl.float32)
        logits = row_products(round_to(queries, low.dtype), low) * scale
        logits = tl.where(valid[None], logits, unscored[None])
        addresses = entry(out, (batch, heads[:, None], numbers[None]))
        tl.store(addresses, logits, mask=is_member[:, None] & (numbers < blocks)[None])
    else:
        query = tl.sum(queries, 0)[None] * (scale / CONFIG.group)
        bounds = tl.where(valid, upper_bounds(query, low, high), unscored)
        tl.store(entry(out, (batch, key_head, numbers)), bounds, mask=numbers < blocks)


@triton.jit
def divide(x, y):
    """x / y, refined so that x / x is 1. `tl.div_rn` would take a slow path for each x of 0."""
    inverse = 1 / y
    rough = x * inverse
    return tl.fma(tl.fma(-rough, y, x), inverse, rough)


@triton.jit(do_not_specialize=["key_heads", "blocks"])
def vote(logits, out, lengths, starts, key_heads, blocks, CONFIG: tl.constexpr):
    """Each head takes a softmax over the blocks, and its group takes the mean of those.

    A logit that is NaN stays out of the sum, so that only its own block's score is NaN.
    """
    batch, key_head = tl.program_id(0) // key_heads, tl.program_id(0) % key_heads
    member, steps = tl.arange(0, CONFIG.rows)[:, None], tl.arange(0, CONFIG.chunk)
    heads, valid = key_head * CONFIG.group + member, member < CONFIG.group
    pdl_wait(CONFIG.uses_pdl)
    count, _, _, is_bad = valid_blocks(lengths, starts, batch, blocks, CONFIG.block_size)

    row_max, row_sum, _ = empty_state(CONFIG.rows, 1)
    for first in range(0, count, CONFIG.chunk):
        numbers = (first + steps)[None]
        tile = tl.load(entry(logits, (batch, heads, numbers)), valid & (numbers < count), NEG_INF)
        tile = tl.where(tile < -NEG_INF, tile, NEG_INF)
        weights, alpha, row_max, row_sum = softmax_weights(row_max, row_sum, tile, LOG2_E)
    shift = tl.where(row_sum > 0, row_max, 0.0)[:, None]
    total = tl.where(row_sum > 0, row_sum, 1.0)[:, None]
    for first in range(0, blocks, CONFIG.chunk):
        numbers = (first + steps)[None]
        tile = tl.load(entry(logits, (batch, heads, numbers)), valid & (numbers < count), NEG_INF)
        shares = divide(tl.exp2(tile * LOG2_E - shift), total)
        mean = divide(column_sums(shares), 1.0 * CONFIG.group)
        votes = tl.where(numbers < count, mean[None], tl.where(is_bad, float("nan"), NEG_INF))
        tl.store(entry(out, (batch, key_head, numbers)), votes, mask=numbers < blocks)


def plan_scores(call: ScoreCall, results: Sequence[Tensor], device: Device) -> list[Launch]:
    """The launches that fill the scores, and the pooled logits."""
    (q, data, covered, block_size, lengths, starts, scale), (scores, logits) = call, results
    batch, key_heads, blocks, parts, size = data.shape
    group, uses_pdl = q.shape[2] // key_heads, device.has_pdl
    is_pooled = parts == PARTS["pooled"]
    room = CHUNK_BYTES // 8 if device.is_cramped else CHUNK_BYTES
    widens = is_pooled and q.dtype != data.dtype
    item = 4 if widens else data.element_size()
    chunk = max(16, room // (parts * size_class(size) * item))
    config = ScoreConfig(
        size, group, triton.next_power_of_2(group), block_size, chunk, widens, uses_pdl
    )
    rows, ends = POOLED_ROWS if is_pooled else config.rows, (table(lengths), table(starts))
    args = (
        view(q.transpose(1, 2)), view(data[:, :, :, 0]),
        None if is_pooled else view(data[:, :, :, 1]), table(covered),
        table(logits if is_pooled else scores), *ends, scale,
        *do_not_specialize(key_heads, q.shape[1], blocks), config._replace(rows=rows), 0,
    )  # fmt: skip
    programs = batch * triton.cdiv(blocks, chunk) * key_heads * triton.cdiv(group, rows)
    launches = [Launch(score_summaries, programs, args, pdl_options(uses_pdl))]
    if is_pooled:
        config = config._replace(chunk=max(16, VOTES // config.rows))
        voting = table(logits), table(scores), *ends, key_heads, blocks, config
        options = {"num_warps": 8} | pdl_options(uses_pdl)
        launches.append(Launch(vote, batch * key_heads, voting, options))
    return launches
