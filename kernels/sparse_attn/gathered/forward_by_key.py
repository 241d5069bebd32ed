"""The forward pass, key block by key block, and the merge of its parts. See `runs`."""

import triton
import triton.language as tl

from sparse_attn.core.numerics import dot, round_to, row_products
from sparse_attn.core.softmax import (
    LOG2_E,
    NEG_INF,
    State,
    empty_state,
    finish,
    softmax_weights,
)
from sparse_attn.core.tensors import entry, load_rows, padded, store_rows
from sparse_attn.gathered.rows import find_rows, masked_logits
from sparse_attn.gathered.runs import find_chunk, find_share, gather_rows, load_block
from sparse_attn.patterns.block_list import list_number


@triton.jit
def forward_by_key(qkv, parts, problem, chunks, score_mod, bias, CONFIG: tl.constexpr):
    """A part for each row of each entry: [chunk, 0, entry and row]. A block is one piece."""
    q, k, v = qkv
    outs, lses = parts
    chunk, place, first, last = find_share(problem, chunks, tl.program_id(0), CONFIG)
    s = chunk.heads.sequence
    while first < last:
        block = tl.load(chunks.key_blocks + chunk.base + first)
        end = tl.minimum(tl.load(chunk.bounds + block + 1), last)
        own, keys, values = load_block(k, v, problem, chunk.heads, block, 0, CONFIG)
        for done in range(0, (end - first) * CONFIG.list_rows, CONFIG.BLOCK_M):
            rows, indices, numbers = gather_rows(problem, chunks, chunk, first, end, done, CONFIG)
            queries = load_rows(q, s.batch, rows.heads, rows.tokens, rows.valid, CONFIG.head_dim)
            scores = row_products(queries, keys)
            logits = masked_logits(scores, score_mod, bias, s, rows, indices, own, CONFIG)[0]
            none = empty_state(CONFIG.BLOCK_M, 1)
            weights, _, row_max, row_sum = softmax_weights(
                none.row_max, none.row_sum, logits, score_mod.outer
            )
            out, lse = finish(State(row_max, row_sum, dot(round_to(weights, values.dtype), values)))
            store_rows(outs, place, 0, numbers, rows.valid, out, CONFIG.head_dim_v)
            tl.store(entry(lses, (place, numbers)), lse, mask=rows.valid)
        first = end


@triton.jit
def merge_entries(parts, results, blocks, problem, chunks, CONFIG: tl.constexpr):
    """Merge the parts of BLOCK_M rows of a chunk. An entry that names no key block has none."""
    outs, lses = parts
    out, lse = results
    query_blocks, width, key_blocks = problem.sizes
    tiles = tl.cdiv(chunks.query_blocks * CONFIG.list_rows, CONFIG.BLOCK_M)
    place = tl.program_id(0) // tiles
    chunk = find_chunk(problem, chunks, chunks.first + place, CONFIG)
    batch = chunk.heads.sequence.batch
    lanes = tl.program_id(0) % tiles * CONFIG.BLOCK_M + tl.arange(0, CONFIG.BLOCK_M)
    own, row = lanes // CONFIG.list_rows, lanes % CONFIG.list_rows
    rows = find_rows(chunk.heads, chunk.first_block + own, row, own < chunks.query_blocks, CONFIG)
    lists = list_number(problem, batch, chunk.heads.first) * query_blocks + rows.query_blocks

    state = empty_state(CONFIG.BLOCK_M, padded(CONFIG.head_dim_v))
    for index in range(width):
        block = tl.load(blocks + lists * width + index, mask=rows.valid, other=key_blocks)
        numbers = (own * width + index) * CONFIG.list_rows + row
        logit = tl.load(entry(lses, (place, numbers)), mask=block < key_blocks, other=NEG_INF)
        part = load_rows(outs, place, 0, numbers, logit != NEG_INF, CONFIG.head_dim_v)
        weight, alpha, row_max, row_sum = softmax_weights(
            state.row_max, state.row_sum, logit[:, None], 1.0, LOG2_E
        )
        state = State(row_max, row_sum, state.acc * alpha[:, None] + weight * part.to(tl.float32))
    result, log_sum = finish(state, LOG2_E)
    store_rows(out, batch, rows.heads, rows.tokens, rows.valid, result, CONFIG.head_dim_v)
    tl.store(entry(lse, (batch, rows.heads, rows.tokens)), log_sum, mask=rows.valid)
