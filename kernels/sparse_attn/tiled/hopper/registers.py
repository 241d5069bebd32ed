"""Functions that change no value, and only steer where and when the compiler computes it."""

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
