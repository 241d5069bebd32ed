"""Ordinary integer arithmetic, spelled so that the compiler picks better registers for it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def uniform(number):
    """The same number, in a form that ptxas knows to be the same in all of a warp's threads.

    A loop that it bounds then counts in uniform registers, from which the tensor cores take their
    addresses. Otherwise those are moved there at every step, just when a product should start.
    """
    maximum: gl.constexpr = "redux.sync.max.s32 $0, $1, -1;"
    return gl.inline_asm_elementwise(maximum, "=r,r", [number], gl.int32, is_pure=False, pack=1)


@gluon.jit
def afresh(number):
    """The same number, but whatever is computed from it is computed here, and not before.

    The compiler would otherwise work out addresses long before they are needed, such as those of
    all five products at the start of a step, and run out of registers to keep them in.
    """
    copy: gl.constexpr = "mov.b32 $0, $1;"
    return gl.inline_asm_elementwise(copy, "=r,r", [number], gl.int32, is_pure=False, pack=1)


@gluon.jit
def fresh_columns(columns):
    """The same column numbers, in a product's layout, with nothing computed from them before here.

    Two bits of a column's number come from the thread, and the others from the register. Kept
    apart, the others are constants. Together they would fill 32 registers for the whole loop.
    """
    return (columns & ~6) + ((columns & 6) + afresh(gl.to_tensor(0)) & 6)
