"""Token by token: a program owns some rows of one list, and gathers the key blocks in it.

Its products have only as many rows as the list has, so this suits large groups. Each key is loaded
again for every list that names it, and the L2 cache sets the speed.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.numerics import add_product, row_products
from sparse_attn.core.softmax import empty_state, finish, softmax_update
from sparse_attn.core.tensors import entry, load_rows, padded, store_rows
from sparse_attn.gathered.rows import (
    add_entry_sums,
    find_heads,
    find_keys,
    find_rows,
    masked_logits,
)
from sparse_attn.patterns.block_list import list_number
from sparse_attn.tiled.gradients import finish_queries, prepare_queries, recompute, through_softmax


class Work(NamedTuple):
    heads: Any
    rows: Any
    numbers: tl.tensor  # the list's address
    steps: tl.tensor


@triton.jit
def find_work(problem, CONFIG: tl.constexpr):
    TILES: tl.constexpr = (CONFIG.list_rows + CONFIG.BLOCK_M - 1) // CONFIG.BLOCK_M  # in a list
    query_blocks, width, _ = problem.sizes
    tile, number = tl.program_id(0) % TILES, tl.program_id(0) // TILES
    heads, block = find_heads(problem, number // query_blocks, CONFIG), number % query_blocks
    lanes = tile * CONFIG.BLOCK_M + tl.arange(0, CONFIG.BLOCK_M)
    rows = find_rows(heads, block, lanes, lanes < CONFIG.list_rows, CONFIG)
    row = list_number(problem, heads.sequence.batch, heads.first) * query_blocks + block
    has_queries = block * CONFIG.query_block_size < heads.sequence.queries
    count = tl.load(problem.extents + row, mask=has_queries, other=0)
    return Work(heads, rows, problem.numbers + row * width, count * CONFIG.pieces)


@triton.jit
def take_step(queries, k, v, problem, score_mod, bias, work, step, CONFIG: tl.constexpr):
    """A step's keys, values and logits, and the softcap's derivative."""
    s, key_head, index = work.heads.sequence, work.heads.key_head, step // CONFIG.pieces
    own = find_keys(problem, s, tl.load(work.numbers + index), step % CONFIG.pieces, CONFIG)
    last = (work.rows.query_blocks + 1) * CONFIG.query_block_size + s.after
    is_read = own.valid & (own.numbers < last)  # some row may see it
    keys = load_rows(k, s.batch, key_head, own.tokens, is_read, CONFIG.head_dim)
    values = load_rows(v, s.batch, key_head, own.tokens, is_read, CONFIG.head_dim_v)
    scores = row_products(queries, keys)
    logits, derivative = masked_logits(scores, score_mod, bias, s, work.rows, index, own, CONFIG)
    return keys, values, logits, derivative


@triton.jit
def forward_by_query(qkv, results, problem, score_mod, bias, CONFIG: tl.constexpr):
    q, k, v = qkv
    out, lse = results
    work = find_work(problem, CONFIG)
    batch, rows = work.heads.sequence.batch, work.rows
    queries = load_rows(q, batch, rows.heads, rows.tokens, rows.valid, CONFIG.head_dim)
    state = empty_state(CONFIG.BLOCK_M, padded(CONFIG.head_dim_v))
    for step in range(work.steps):
        found = take_step(queries, k, v, problem, score_mod, bias, work, step, CONFIG)
        state = softmax_update(state, found[2], score_mod.outer, found[1])
    result, log_sum = finish(state)
    store_rows(out, batch, rows.heads, rows.tokens, rows.valid, result, CONFIG.head_dim_v)
    tl.store(entry(lse, (batch, rows.heads, rows.tokens)), log_sum, mask=rows.valid)


@triton.jit
def dq_by_query(saved, results, problem, score_mod, bias, CONFIG: tl.constexpr):
    """dQ, and the sums for the bias's gradient. No two programs add to one number."""
    forward, grad_q, grad_bias, scale = results
    work = find_work(problem, CONFIG)
    batch, rows = work.heads.sequence.batch, work.rows
    queries = prepare_queries(saved, forward, batch, rows.heads, rows.tokens, rows.valid, CONFIG)
    total = tl.full([CONFIG.BLOCK_M, padded(CONFIG.head_dim)], 0.0, tl.float32)
    row_sum = tl.full([CONFIG.BLOCK_M], 0.0, tl.float32)
    for step in range(work.steps):
        keys, values, logits, derivative = take_step(
            queries.rows, saved.k, saved.v, problem, score_mod, bias, work, step, CONFIG
        )
        weights = recompute(logits, score_mod.outer, queries.log_sum[:, None])
        grad_weights = row_products(queries.grad_out, values)
        grad_logits = through_softmax(weights, grad_weights, queries.delta[:, None], None)[1]
        total = add_product(total, grad_logits * derivative, keys)
        row_sum += tl.sum(weights, 1)
        if grad_bias is not None:
            add_entry_sums(grad_bias, batch, rows, step // CONFIG.pieces, grad_logits, weights)
    total = finish_queries(saved, total, row_sum, batch, rows.heads, rows.tokens, rows.valid)
    store_rows(grad_q, batch, rows.heads, rows.tokens, rows.valid, total * scale, CONFIG.head_dim)
