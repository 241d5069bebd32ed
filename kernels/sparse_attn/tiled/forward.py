"""The portable forward kernel: any pattern, GPU, dtype, head size and strides."""

import triton
import triton.language as tl

from sparse_attn.core.numerics import row_products
from sparse_attn.core.softmax import empty_state, finish, softmax_update
from sparse_attn.core.tensors import entry, load_rows, padded, store_rows
from sparse_attn.tiled.steps import load_step, own_rows, step_dropout, step_logits


@triton.jit
def forward_kernel(qkv, k_desc, v_desc, results, problem, score_mod, CONFIG: tl.constexpr):
    """One program attends from one tile of queries to the keys that its pattern visits."""
    q, k, v = qkv
    out, lse = results
    work = CONFIG.pattern.tile(problem, tl.program_id(0), 0, CONFIG)
    batch, head, key_head = work.batch, work.head, work.head // CONFIG.group
    rows, is_written = own_rows(work, CONFIG)
    queries = load_rows(q, batch, head, rows.tokens, rows.valid, CONFIG.head_dim)

    state = empty_state(CONFIG.BLOCK_M, padded(CONFIG.head_dim_v))
    for SEGMENT in tl.static_range(tl.constexpr(CONFIG.segments)):  # a loop for each
        steps, cursor = CONFIG.pattern.begin(work, SEGMENT, CONFIG)
        for _step in range(steps):
            keys, values = load_step(
                k, v, (k_desc, v_desc), key_head, work, cursor, SEGMENT, CONFIG
            )
            scores = row_products(queries, keys)
            logits = step_logits(scores, score_mod, head, work, cursor, False, SEGMENT, CONFIG)[0]
            keep = None
            if score_mod.dropout is not None:
                keep = step_dropout(score_mod.dropout, head, work, cursor, False, SEGMENT, CONFIG)
            state = softmax_update(state, logits, score_mod.common.outer, values, keep)
            cursor = CONFIG.pattern.advance(work, cursor, SEGMENT, CONFIG)

    result, log_sum = finish(state)
    store_rows(out, batch, head, rows.tokens, is_written, result, CONFIG.head_dim_v)
    tl.store(entry(lse, (batch, head, rows.tokens)), log_sum, mask=is_written)
