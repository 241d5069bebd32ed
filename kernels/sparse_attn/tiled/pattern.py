"""What a sparsity pattern is: index arithmetic, with no load, barrier or layout.

A program owns one tile of BLOCK_M *rows*, and takes the *columns* that they see in steps of
BLOCK_N. In a pattern the rows are queries and the columns are keys. In its transpose, which gives
dK and dV, the rows are keys and the columns are the queries that see them.

The steps come in one or two *segments*, such as full blocks and masked ones, or a window and the
text. Each is compiled apart, so the bulk of the steps, segment 0, pays nothing for the others.
"""

import hashlib
from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparse_attn.core.tma import Box


@triton.jit
def everywhere(lanes):
    """True in each lane, in a form that the compiler sees through, and so drops the mask."""
    return lanes == lanes


@triton.jit
def past(lanes, first):
    """`lanes - first`, for a mask. Spelled so, it saves Hopper 32 registers for the whole loop.

    In a product's result, two bits of a column's lane come from the thread, and the others from
    the register. Kept apart, the others are constants.
    """
    return (lanes & ~6) - (first - (lanes & 6))


@triton.jit
def next_number(work, cursor, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    return cursor + 1


@triton.jit
def valid_columns(work, cursor, rows, columns, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    return CONFIG.pattern.columns(work, cursor, columns, SEGMENT, CONFIG)[1]


@triton.jit
def never(work, cursor, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    return False


@triton.jit
def first_column(work, cursor, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    return (CONFIG.pattern.columns(work, cursor, 0, SEGMENT, CONFIG)[0],)


@triton.jit
def first_row(work, SEGMENT: tl.constexpr, CONFIG: tl.constexpr):
    return True, (CONFIG.pattern.rows(work, 0, CONFIG)[0],)


class Pattern(str):
    """Some `triton.jit` functions, which Gluon can call too. Each also takes `CONFIG`.

    Required:

    - `tile(problem, index, member)`: the *work* of a program, with `batch` and `head` in it.
      `member` is a query head's place in its group, for a transpose whose heads differ.
    - `rows(work, lanes)`: each row's token, whether it is read, and whether it is written.
    - `begin(work, SEGMENT)`: the count of steps, which may be 0, and the first step's *cursor*.
    - `columns(work, cursor, lanes, SEGMENT)`: each column's token, and whether it is valid.

    Optional:

    - `advance(work, cursor, SEGMENT)`: the next cursor. By default, it is one more.
    - `mask(work, cursor, row lanes, column lanes, SEGMENT)`: which pairs are visible. By default,
      all in the valid columns. A transpose may leave columns that are not valid visible.
    - `is_full(work, cursor, SEGMENT)`: whether Hopper may skip that mask. By default, never.
    - `coords(work, cursor, SEGMENT)`: the columns' place in the segment's TMA `Box`. By default,
      their first token.
    - `row_coords(work, SEGMENT)`: whether the rows lie in that segment's `Box`, and where.
    - `leader(problem, index, work)`, for a transpose: the last earlier program whose steps begin
      with all of this one's, or -1. Hopper's backward pass needs it to give dQ fixed bits.

    A bias, ALiBi and dropout also need `work.sequence`, as in `patterns.sequences`.

    Triton finds a compiled kernel by the text of its constants. So a pattern is a string, the
    digest of its functions' source: to edit one of them is to compile again.
    """

    def __new__(cls, **functions: Any) -> "Pattern":
        defaults = dict(advance=next_number, mask=valid_columns, is_full=never)
        functions = defaults | dict(coords=first_column, row_coords=first_row) | functions
        sources = [(name, getattr(x, "cache_key", None)) for name, x in sorted(functions.items())]
        pattern = super().__new__(cls, hashlib.sha256(repr(sources).encode()).hexdigest()[:16])
        vars(pattern).update(functions)
        return pattern


class Blocks(NamedTuple):
    """What a kernel asks a pattern for."""

    BLOCK_M: int
    BLOCK_N: int
    is_transposed: bool
    is_hopper: bool  # every copy is TMA's, which reads its columns whether they are valid or not
    is_ordered: bool = False  # programs will wait for their `leader`


class Tiling(NamedTuple):
    """The pattern's answer."""

    pattern: Pattern
    tiles: int  # for all batch rows and heads
    problem: Any  # the first argument of `tile`
    segments: int = 1
    shape: Any = None  # the pattern's own constants, as `CONFIG.shape`
    heads_differ: bool = False  # the query heads of a group do not all see the same keys
    row_boxes: tuple[Box, ...] = ()  # for each segment. The default is a line of tokens
    column_boxes: tuple[Box, ...] = ()
    prefers_tma: bool = False  # in the portable kernels too, for segment 0


class Config(NamedTuple):
    """What a tiled kernel is compiled for."""

    pattern: Pattern
    shape: Any
    segments: int
    BLOCK_M: int
    BLOCK_N: int
    head_dim: int
    head_dim_v: int
    group: int  # query heads that share a key head
    together: int  # of those, how many take the same steps: all, or one
    precise: bool  # which tanh a softcap uses
    is_hopper: bool
    is_ordered: bool
    parts: int = 1  # Hopper's backward programs for one tile of keys: one, or a group's heads
