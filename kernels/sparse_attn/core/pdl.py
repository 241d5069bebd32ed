"""Programmatic dependent launch (PDL): a kernel starts while the one before it ends."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def pdl_options(wanted: bool) -> dict[str, bool]:
    """The option that turns PDL on. The kernel must call `gdc_wait` before any load."""
    return {"launch_pdl": True} if wanted else {}  # other vendors' compilers refuse the name


@triton.jit
def pdl_wait(USES_PDL: tl.constexpr, SIGNALS: tl.constexpr = True):
    """Wait for the kernel before this one to end. With SIGNALS, let the next one start."""
    if USES_PDL:
        gdc_wait()
        if SIGNALS:
            gdc_launch_dependents()


@triton.jit
def prefetch(address):
    """Have one thread start this address on its way to the L2 cache. It may precede `gdc_wait`.

    It also keeps the address's arithmetic ahead of that wait, where the compiler would not.
    """
    ASSEMBLY: tl.constexpr = """{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;
        @first prefetch.global.L2 [$1]; }"""
    tl.inline_asm_elementwise(ASSEMBLY, "=r,l", [address], tl.int32, is_pure=False, pack=1)
