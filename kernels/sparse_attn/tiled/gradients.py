"""The backward pass of attention, one pair of tiles at a time, for any pattern of keys.

With weights P = softmax(logits) and the output O = P V:

    dV = Pᵀ dO        dP = dO Vᵀ        dlogits = P * (dP - delta)
    delta = rowsum(dO * O) - dlse       dQ = dlogits K        dK = dlogitsᵀ Q

P is recomputed from the lse. One kernel owns a tile of queries and sums dQ over keys; a second
owns a tile of keys and sums dK and dV over queries. No two programs add to one number, so the
result has the same bits every time. A pattern supplies the walk, and each pair's masked logits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.core.numerics import add_product, at_most, row_products
from sparse_attn.core.softmax import LOG2_E, NEG_INF
from sparse_attn.core.tensors import entry, load_rows, row_starts, view


class Saved(NamedTuple):
    """What a backward kernel reads. All are Views; the last three have no channel axis."""

    q: Any
    k: Any
    v: Any
    grad_out: Any
    log_sums: Any  # the query kernel writes these three, and the key kernel reads them
    deltas: Any
    norms: Any  # or None: see `finish_queries`


class Queries(NamedTuple):
    """A tile of queries, and all that the backward pass needs of them."""

    rows: tl.tensor  # [queries, key size]
    grad_out: tl.tensor  # [queries, value size]
    log_sum: tl.tensor  # [queries], in base 2; +inf where there are no keys, so that P is 0
    delta: tl.tensor  # [queries]
    norm: tl.tensor  # [queries], a factor on the recomputed weights that is very nearly 1


def wide_rows(upstream: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of the output and the lse. After `out.sum()`, the first has to be copied.

    Its channels have the stride 0 there, and would load one number at a time.
    """
    grad_out, grad_lse = upstream
    return [grad_out if grad_out.stride(-1) == 1 else grad_out.contiguous(), grad_lse]


def save(
    q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor, is_packed: bool = False,
    is_biased: bool = False,
) -> Saved:  # fmt: skip
    """With room for three numbers a query, whose tokens are consecutive and aligned."""
    batch, heads, tokens, _ = q.shape
    shape = (3, 1 if is_packed else batch, heads, 16 * triton.cdiv(tokens, 16))
    log_sums, deltas, norms = q.new_empty(shape, dtype=torch.float32).expand(-1, batch, -1, -1)
    views = map(view, (q, k, v, grad_out, log_sums, deltas))
    return Saved._make([*views, view(norms) if q.dtype == torch.float32 or is_biased else None])


@triton.jit
def prepare_queries(saved, results, batch, head, tokens, valid, CONFIG: tl.constexpr):
    """Load a tile of queries, and work out and store its `log_sum` and `delta`."""
    out, lse, grad_lse = results
    at = (batch, head, tokens)
    log_sum = tl.load(entry(lse, at), mask=valid, other=NEG_INF)
    sees = log_sum != NEG_INF  # a query with no keys is not read: it may be padding
    rows = load_rows(saved.q, batch, head, tokens, sees, CONFIG.head_dim)
    grad_out = load_rows(saved.grad_out, batch, head, tokens, sees, CONFIG.head_dim_v)
    outs = load_rows(out, batch, head, tokens, sees, CONFIG.head_dim_v)
    delta = tl.sum(grad_out.to(tl.float32) * outs.to(tl.float32), 1)
    delta -= tl.load(entry(grad_lse, at), mask=sees, other=0.0)
    log_sum = tl.where(sees, log_sum * LOG2_E, -NEG_INF)
    tl.store(row_starts(saved.log_sums, batch, head, tokens), log_sum, mask=valid)
    tl.store(row_starts(saved.deltas, batch, head, tokens), delta, mask=valid)
    return Queries(rows, grad_out, log_sum, delta, tl.full(tokens.shape, 1.0, tl.float32))


@triton.jit
def finish_queries(saved, grad_q, row_sum, batch, head, tokens, valid):
    """Correct dQ, and the key kernel's weights, for the rounding of the lse.

    That rounding makes a row's recomputed weights miss a sum of 1. It matters in fp32, and where a
    bias makes the lse huge.
    """
    if saved.norms is not None:
        norm = 1.0 / tl.where(row_sum == 0.0, 1.0, row_sum)
        tl.store(row_starts(saved.norms, batch, head, tokens), norm, mask=valid)
        grad_q *= norm[:, None]
    return grad_q


@triton.jit
def load_queries(saved, batch, head, tokens, valid, CONFIG: tl.constexpr):
    """A tile of queries that `prepare_queries` has been over."""
    norm = tl.full(tokens.shape, 1.0, tl.float32)
    if saved.norms is not None:
        norm = tl.load(row_starts(saved.norms, batch, head, tokens), mask=valid, other=1.0)
    return Queries(
        load_rows(saved.q, batch, head, tokens, valid, CONFIG.head_dim),
        load_rows(saved.grad_out, batch, head, tokens, valid, CONFIG.head_dim_v),
        tl.load(row_starts(saved.log_sums, batch, head, tokens), mask=valid, other=0.0),
        tl.load(row_starts(saved.deltas, batch, head, tokens), mask=valid, other=0.0),
        norm,
    )


@triton.jit
def recompute(logits, scale, log_sum, ceiling=0.0):
    """The softmax's weights. The minimum keeps them finite where a huge lse was rounded down."""
    return tl.exp2(at_most(logits * scale - log_sum, ceiling))


@triton.jit
def through_softmax(weights, grad_weights, delta, keep):
    """The weights that met the values, and the logits' gradient. `keep` is dropout's, or None."""
    if keep is None:
        return weights, weights * (grad_weights - delta)
    else:
        return weights * keep, weights * (grad_weights * keep - delta)


@triton.jit
def query_step(grad_q, row_sum, queries, keys, values, logits, scale, derivative, keep):
    """Add one tile of keys to dQ. `logits * scale` is [queries, keys], masked, in base 2."""
    grad_weights = row_products(queries.grad_out, values)
    weights = recompute(logits, scale, queries.log_sum[:, None])
    _, grad_logits = through_softmax(weights, grad_weights, queries.delta[:, None], keep)
    return add_product(grad_q, grad_logits * derivative, keys), row_sum + tl.sum(weights, 1)


@triton.jit
def key_step(grad_k, grad_v, queries, values, logits, scale, derivative, keep):
    """Add one tile of queries to dK and dV. Tiles are [keys, queries], so none is transposed."""
    grad_weights = row_products(values, queries.grad_out)
    weights = recompute(logits, scale, queries.log_sum[None, :]) * queries.norm[None, :]
    weights, grad_logits = through_softmax(weights, grad_weights, queries.delta[None, :], keep)
    grad_v = add_product(grad_v, weights, queries.grad_out)
    return add_product(grad_k, grad_logits * derivative, queries.rows), grad_v, grad_logits
