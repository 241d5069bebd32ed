"""The backward pass, key block by key block. See `runs`. Gradients are fp32, and start at 0."""

import triton
import triton.language as tl

from sparse_attn.core.numerics import add_product, dot, round_to, row_products
from sparse_attn.core.tensors import load_rows, padded, row_starts, store_rows
from sparse_attn.gathered.rows import Rows, add_entry_sums, find_heads, masked_logits
from sparse_attn.gathered.runs import find_chunk, find_share, gather_rows, load_block
from sparse_attn.tiled.gradients import (
    load_prepared,
    prepare_queries,
    program_tokens,
    recompute,
    through_softmax,
)


@triton.jit(do_not_specialize=["heads", "tokens"])
def prepare_kernel(saved, forward, heads, tokens, CONFIG: tl.constexpr):
    """Each query's `log_sum` and `delta`."""
    batch, head, own = program_tokens(heads, tokens, CONFIG.BLOCK_M)
    prepare_queries(saved, forward, batch, head, own, own < tokens, CONFIG)


@triton.jit
def add_rows(x, batch, head, tokens, valid, rows, SIZE: tl.constexpr):
    channels = tl.arange(0, padded(SIZE))[None, :]
    addresses = row_starts(x, batch, head, tokens)[:, None] + channels
    tl.atomic_add(addresses, rows, mask=valid[:, None] & (channels < SIZE), sem="relaxed")


@triton.jit
def add_run(
    sums, block, saved, grad_q, grad_bias, scale, problem, chunks, chunk, first, end,
    score_mod, bias, CONFIG: tl.constexpr,
):  # fmt: skip
    """dK and dV with the entries from `first` to `end` in them. Any other gradient is added to."""
    own, keys, values = block
    grad_k, grad_v = sums
    s = chunk.heads.sequence
    for done in range(
        0, tl.where(own.first < own.end, end - first, 0) * CONFIG.list_rows, CONFIG.BLOCK_M
    ):
        listed, indices, _ = gather_rows(problem, chunks, chunk, first, end, done, CONFIG)
        sees = listed.valid & (listed.queries + s.after >= own.first)  # padding may hold NaN
        rows = Rows(listed.query_blocks, listed.queries, listed.tokens, listed.heads, sees)
        loaded = (
            load_rows(saved.q, s.batch, rows.heads, rows.tokens, sees, CONFIG.head_dim),
            load_rows(saved.grad_out, s.batch, rows.heads, rows.tokens, sees, CONFIG.head_dim_v),
        )
        queries = load_prepared(saved, loaded, s.batch, rows.heads, rows.tokens, sees)
        grad_weights = row_products(queries.grad_out, values)
        scores = row_products(queries.rows, keys)
        logits, derivative = masked_logits(scores, score_mod, bias, s, rows, indices, own, CONFIG)
        weights = recompute(logits, score_mod.outer, queries.log_sum[:, None])
        weights *= queries.norm[:, None]
        grad_logits = through_softmax(weights, grad_weights, queries.delta[:, None], None)[1]
        if grad_bias is not None:
            add_entry_sums(grad_bias, s.batch, rows, indices, grad_logits, weights)
        grad_scores = grad_logits * derivative
        grad_v = add_product(grad_v, weights.T, queries.grad_out)
        grad_k = add_product(grad_k, grad_scores.T, queries.rows)
        if grad_q is not None:
            part = dot(round_to(grad_scores, keys.dtype), keys)
            add_rows(grad_q, s.batch, rows.heads, rows.tokens, sees, part * scale, CONFIG.head_dim)
    return grad_k, grad_v


@triton.jit
def backward_by_key(saved, results, problem, chunks, score_mod, bias, CONFIG: tl.constexpr):
    """Every gradient in one kernel, which adds to them in no fixed order."""
    grad_q, grad_k, grad_v, grad_bias, scale = results
    program, piece = tl.program_id(0) // CONFIG.pieces, tl.program_id(0) % CONFIG.pieces
    chunk, _, first, last = find_share(problem, chunks, program, CONFIG)
    batch, key_head = chunk.heads.sequence.batch, chunk.heads.key_head
    while first < last:
        number = tl.load(chunks.key_blocks + chunk.base + first)
        end = tl.minimum(tl.load(chunk.bounds + number + 1), last)
        block = load_block(saved.k, saved.v, problem, chunk.heads, number, piece, CONFIG)
        sums = tl.zeros(block[1].shape, tl.float32), tl.zeros(block[2].shape, tl.float32)
        dk, dv = add_run(
            sums, block, saved, grad_q, grad_bias, scale, problem, chunks, chunk, first, end,
            score_mod, bias, CONFIG,
        )  # fmt: skip
        add_rows(
            grad_k, batch, key_head, block[0].tokens, block[0].valid, dk * scale, CONFIG.head_dim
        )
        add_rows(grad_v, batch, key_head, block[0].tokens, block[0].valid, dv, CONFIG.head_dim_v)
        first = end


@triton.jit
def dkv_by_key(saved, results, problem, chunks, score_mod, bias, CONFIG: tl.constexpr):
    """dK and dV with fixed bits: one program takes all of a block's runs, in order."""
    grad_k, grad_v, scale = results
    MEMBERS: tl.constexpr = CONFIG.group // CONFIG.together  # sets of lists on one key head
    program, piece = tl.program_id(0) // CONFIG.pieces, tl.program_id(0) % CONFIG.pieces
    first_heads, number = program // problem.sizes[2] * MEMBERS, program % problem.sizes[2]
    heads = find_heads(problem, first_heads, CONFIG)
    block = load_block(saved.k, saved.v, problem, heads, number, piece, CONFIG)
    sums = tl.zeros(block[1].shape, tl.float32), tl.zeros(block[2].shape, tl.float32)
    for each in range(MEMBERS * chunks.per_set):
        chunk = find_chunk(problem, chunks, first_heads * chunks.per_set + each, CONFIG)
        first, end = tl.load(chunk.bounds + number), tl.load(chunk.bounds + number + 1)
        sums = add_run(
            sums, block, saved, None, None, scale, problem, chunks, chunk, first, end,
            score_mod, bias, CONFIG,
        )  # fmt: skip
    batch, own = heads.sequence.batch, block[0]
    store_rows(
        grad_k, batch, heads.key_head, own.tokens, own.valid, sums[0] * scale, CONFIG.head_dim
    )
    store_rows(grad_v, batch, heads.key_head, own.tokens, own.valid, sums[1], CONFIG.head_dim_v)
