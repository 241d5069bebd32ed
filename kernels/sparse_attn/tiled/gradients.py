"""The backward pass of attention, one pair of tiles at a time, for any pattern of keys.

With weights P = softmax(logits) and the output O = P V:

    dV = Pᵀ dO        dP = dO Vᵀ        dlogits = P * (dP - delta)
    delta = rowsum(dO * O) - dlse       dQ = dlogits K        dK = dlogitsᵀ Q

P is recomputed from the lse. One kernel owns a tile of queries and sums dQ over keys; a second
owns a tile of keys and sums dK and dV over queries. No two programs add to one number, so the
result has the same bits every time. A pattern says which pairs of tiles meet.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.numerics import add_product, at_most, row_products
from sparse_attn.core.softmax import LOG2_E, NEG_INF
from sparse_attn.core.tensors import entry, load_rows, row_starts


class Saved(NamedTuple):
    """What a backward kernel reads. All are Views; the last three have no channel axis."""

    q: Any
    k: Any
    v: Any
    grad_out: Any
    log_sums: Any  # the dQ kernel writes these three, and the dK/dV kernel reads them
    deltas: Any
    norms: Any  # or None: see `finish_queries`


class Queries(NamedTuple):
    """A tile of queries, and all that the backward pass needs of them."""

    rows: tl.tensor  # [queries, head_dim]
    grad_out: tl.tensor  # [queries, head_dim_v]
    log_sum: tl.tensor  # [queries], in base 2; +inf where there are no keys, so that P is 0
    delta: tl.tensor  # [queries]
    norm: tl.tensor  # [queries], a factor on the recomputed weights that is very nearly 1


@triton.jit
def program_tokens(heads, tokens, COUNT: tl.constexpr):
    """A program's batch row, head and COUNT tokens, in a kernel that passes once over a tensor."""
    head, program = tl.program_id(0) % heads, tl.program_id(0) // heads
    tiles = tl.cdiv(tokens, COUNT)
    return program // tiles, head, program % tiles * COUNT + tl.arange(0, COUNT)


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
    """Correct dQ, and the dK/dV kernel's weights, for the rounding of the lse.

    That rounding makes a row's recomputed weights miss a sum of 1. It matters in fp32, and where a
    bias makes the lse huge.
    """
    if saved.norms is not None:
        norm = 1.0 / tl.where(row_sum == 0.0, 1.0, row_sum)
        tl.store(row_starts(saved.norms, batch, head, tokens), norm, mask=valid)
        grad_q *= norm[:, None]
    return grad_q


@triton.jit
def load_prepared(saved, loaded, batch, head, tokens, valid):
    """Rows of q and dO, with what `prepare_queries` stored. Those not valid get no weights."""
    log_sum = tl.load(row_starts(saved.log_sums, batch, head, tokens), mask=valid, other=0.0)
    delta = tl.load(row_starts(saved.deltas, batch, head, tokens), mask=valid, other=0.0)
    norm = tl.full(tokens.shape, 1.0, tl.float32)
    if saved.norms is not None:
        norm = tl.load(row_starts(saved.norms, batch, head, tokens), mask=valid, other=1.0)
    return Queries(loaded[0], loaded[1], tl.where(valid, log_sum, -NEG_INF), delta, norm)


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
