"""The Gluon functions whose names differ between Triton's releases, under their newest names."""

import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from sparse_attn.runtime.device import release

RELEASE = release(triton.__version__)
_Shared = gl.shared_memory_descriptor

barrier = gl.barrier if RELEASE >= (3, 7) else gl.thread_barrier
async_load = tma.async_load if RELEASE >= (3, 8) else tma.async_copy_global_to_shared
reinterpret = _Shared.reinterpret if RELEASE >= (3, 9) else _Shared._reinterpret
