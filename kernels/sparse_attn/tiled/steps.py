"""One step of a portable kernel: loading its columns, and turning q·k into logits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.core.dropout import keep_factors
from sparse_attn.core.score_mod import ScoreMod, apply_score_mod
from sparse_attn.core.softmax import LOG2_E, NEG_INF
from sparse_attn.core.tensors import load_rows, padded, row_starts
from sparse_attn.core.tma import batch_head_axis, corner


class Source(NamedTuple):
    """A View that a TMA descriptor may stand for as well."""

    data: Any
    strides: tuple[int, ...]
    batch_head_steps: tuple[int, ...]


class TiledScoreMod(NamedTuple):
    """All that changes a logit or a weight. Each option that is None is compiled away."""

    common: ScoreMod  # scale, softcap and ALiBi
    bias: Any  # a [batch, head, query, key] View
    dropout: Any


class Tokens(NamedTuple):
    """A program's rows, or a step's columns."""

    lanes: tl.tensor
    tokens: tl.tensor
    valid: tl.tensor
    first: tl.tensor  # the token of lane 0


def source(x: Tensor) -> Source:
    return Source(x, x.stride(), batch_head_axis(x).steps)


@triton.jit
def own_rows(work, CONFIG: tl.constexpr):
    """The program's rows, and which of them it writes."""
    lanes = tl.arange(0, CONFIG.BLOCK_M)
    tokens, valid, is_written = CONFIG.pattern.rows(work, lanes, CONFIG)
    return Tokens(lanes, tokens, valid, CONFIG.pattern.rows(work, 0, CONFIG)[0]), is_written


@triton.jit
def step_columns(work, cursor, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    lanes = tl.arange(0, CONFIG.BLOCK_N)
    tokens, valid = CONFIG.pattern.columns(work, cursor, lanes, SEGMENT, CONFIG)
    return Tokens(lanes, tokens, valid, CONFIG.pattern.columns(work, cursor, 0, SEGMENT, CONFIG)[0])


@triton.jit
def load_columns(
    x, descriptor, head, work, cursor, SIZE: tl.constexpr, SEGMENT: tl.constexpr,
    CONFIG: tl.constexpr,
):  # fmt: skip
    """[BLOCK_N, SIZE] of x: one TMA copy where there is a descriptor, else row by row."""
    if descriptor is None or SEGMENT > 0:
        columns = step_columns(work, cursor, SEGMENT, CONFIG)
        return load_rows(x, work.batch, head, columns.tokens, columns.valid, SIZE)
    else:
        coords = CONFIG.pattern.coords(work, cursor, SEGMENT, CONFIG)
        box = descriptor.load(corner(x.batch_head_steps, work.batch, head, coords))
        return tl.reshape(box, [CONFIG.BLOCK_N, padded(SIZE)])


@triton.jit
def load_step(k, v, descriptors, head, work, cursor, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    """A step's keys and values; or in a transpose, its queries and dO."""
    k_desc, v_desc = descriptors
    keys = load_columns(k, k_desc, head, work, cursor, CONFIG.head_dim, SEGMENT, CONFIG)
    return keys, load_columns(v, v_desc, head, work, cursor, CONFIG.head_dim_v, SEGMENT, CONFIG)


@triton.jit
def pair_addresses(x, work, head, queries, keys):
    """The addresses in a bias, or its gradient, of these query and key tokens."""
    starts = row_starts(x, work.batch, head, queries - work.sequence.q_base)
    return starts + tl.cast(keys, tl.int64) * x.strides[3]


@triton.jit
def pair_logits(scores, score_mod, work, head, queries, keys, exists, CONFIG: tl.constexpr):
    """Logits and the softcap's derivative, for tokens that broadcast against `scores`."""
    distance = 0
    if score_mod.common.slopes is not None:
        sequence = work.sequence
        distance = queries - sequence.q_base + sequence.shift - (keys - sequence.k_base)
    common, batch = score_mod.common, work.batch
    logits, derivative = apply_score_mod(scores, common, batch, head, distance, CONFIG.precise)
    if score_mod.bias is not None:
        addresses = pair_addresses(score_mod.bias, work, head, queries, keys)
        logits += tl.load(addresses, mask=exists, other=0.0).to(tl.float32) * LOG2_E
    return logits, derivative


@triton.jit
def step_logits(
    scores, score_mod, head, work, cursor, IS_TRANSPOSED: tl.constexpr, SEGMENT: tl.constexpr,
    CONFIG: tl.constexpr,
):  # fmt: skip
    """From [rows, columns] of q·k to masked logits. Also gives the softcap's derivative."""
    rows, columns = own_rows(work, CONFIG)[0], step_columns(work, cursor, SEGMENT, CONFIG)
    queries = columns.tokens[None, :] if IS_TRANSPOSED else rows.tokens[:, None]
    keys = rows.tokens[:, None] if IS_TRANSPOSED else columns.tokens[None, :]
    exists = rows.valid[:, None] & columns.valid[None, :]
    logits, derivative = pair_logits(scores, score_mod, work, head, queries, keys, exists, CONFIG)
    row_lanes, column_lanes = rows.lanes[:, None], columns.lanes[None, :]
    visible = CONFIG.pattern.mask(work, cursor, row_lanes, column_lanes, SEGMENT, CONFIG)
    return tl.where(visible, logits, NEG_INF), derivative


@triton.jit
def step_dropout(
    dropout, head, work, cursor, IS_TRANSPOSED: tl.constexpr, SEGMENT: tl.constexpr,
    CONFIG: tl.constexpr,
):  # fmt: skip
    """Dropout's factor for each of a step's weights."""
    rows, columns = own_rows(work, CONFIG)[0], step_columns(work, cursor, SEGMENT, CONFIG)
    batch, q_base, k_base = work.batch, work.sequence.q_base, work.sequence.k_base
    if IS_TRANSPOSED:
        queries, first_key = (columns.tokens - q_base).to(tl.int32), rows.first - k_base
        return keep_factors(dropout, batch, head, queries, first_key, CONFIG.BLOCK_M).T
    else:
        queries, first_key = rows.tokens - q_base, (columns.first - k_base).to(tl.int32)
        return keep_factors(dropout, batch, head, queries, first_key, CONFIG.BLOCK_N)
