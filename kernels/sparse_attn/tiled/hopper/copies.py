"""TMA descriptors, and copies through them into a pipeline's buffers."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sparse_attn.core.tma import Box, axes, corner
from sparse_attn.tiled.hopper import releases


def descriptor(x: Tensor, box: Box) -> TensorDescriptor:
    sizes, strides, block = axes(x, box)
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=len(block))
    return TensorDescriptor(x, sizes, strides, block, layout)


@gluon.jit
def copy_box(source, place, buffer, barrier):
    """Start copying one box into a [rows, channels] buffer. `barrier` completes when it lands."""
    box = releases.reinterpret(buffer, source.dtype, source.block_shape, source.layout)
    releases.async_load(source, place, barrier, box)


@gluon.jit
def copy_columns(
    source, head, work, cursor, buffer, barrier, SEGMENT: gl.constexpr, CONFIG: gl.constexpr
):
    """The same for a step's columns. source: (descriptor, segment 1's own or None, steps)."""
    coords = CONFIG.pattern.coords(work, cursor, SEGMENT, CONFIG)
    place = corner(source[2], work.batch, head, coords)
    copy_box(source[0 if source[1] is None else SEGMENT], place, buffer, barrier)


@gluon.jit
def copy_rows(source, work, buffer, barrier, CONFIG: gl.constexpr):
    """The same for a program's own rows."""
    for SEGMENT in gl.static_range(1 if source[1] is None else 2):
        is_there, coords = CONFIG.pattern.row_coords(work, SEGMENT, CONFIG)
        if is_there:
            place = corner(source[2], work.batch, work.head, coords)
            copy_box(source[SEGMENT], place, buffer, barrier)
