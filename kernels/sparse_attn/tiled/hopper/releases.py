"""What differs between Triton's releases: mostly Gluon's names. The newest are used here."""

import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from sparse_attn.runtime.device import release

RELEASE = release(triton.__version__)
_Shared = gl.shared_memory_descriptor

barrier = gl.barrier if RELEASE >= (3, 7) else gl.thread_barrier
async_load = tma.async_load if RELEASE >= (3, 8) else tma.async_copy_global_to_shared
reinterpret = _Shared.reinterpret if RELEASE >= (3, 9) else _Shared._reinterpret

# Up to 3.8, the backward kernel's steps spill if the compiler knows how many heads a program takes.
# On 3.9 they spill if it does not.
HIDES_TRIP_COUNT = gl.constexpr(RELEASE < (3, 9))
