"""The kernel that turns pooled logits into the pooled-score bias."""

import triton
import triton.language as tl
from torch import Tensor

from sparse_attn.calls import CentreCall
from sparse_attn.core.pdl import pdl_options, pdl_wait
from sparse_attn.core.tensors import entry, table
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import Launch, do_not_specialize
from sparse_attn.selection.budget import Budget, allowance
from sparse_attn.selection.scores import valid_blocks

STEP = tl.constexpr(1024)


@triton.jit(do_not_specialize=["heads", "group", "blocks", "width"])
def centre_logits(
    logits, lists, bias, lengths, starts, budget, strength, heads, group, blocks, width,
    BLOCK_SIZE: tl.constexpr, USES_PDL: tl.constexpr,
):  # fmt: skip
    """A head's logits, less their mean over its listed blocks. The recent blocks take no part."""
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    pdl_wait(USES_PDL)
    valid, _, length, _ = valid_blocks(lengths, starts, batch, blocks, BLOCK_SIZE)
    _, _, scored = allowance(budget, valid, length, BLOCK_SIZE)

    total, count = tl.zeros([STEP], tl.float32), tl.zeros([STEP], tl.int32)
    for first in range(0, width, STEP):
        indices = first + tl.arange(0, STEP)
        listed = tl.load(entry(lists, (batch, head // group, indices)), indices < width, -1)
        counts = (listed >= 0) & (listed < scored)
        total += tl.load(entry(logits, (batch, head, listed)), counts, 0.0)
        count += counts.to(tl.int32)
    centre = tl.sum(total, 0) / tl.maximum(tl.sum(count, 0), 1)
    for first in range(0, blocks, STEP):
        numbers = first + tl.arange(0, STEP)
        own = tl.load(entry(logits, (batch, head, numbers)), numbers < scored, 0.0)
        biases = tl.where(numbers < scored, strength * (own - centre), 0.0)
        tl.store(entry(bias, (batch, head, numbers)), biases, mask=numbers < blocks)


def plan_bias(call: CentreCall, bias: Tensor, device: Device) -> list[Launch]:
    (batch, heads, blocks), (_, key_heads, width) = call.logits.shape, call.lists.shape
    args = (
        *map(table, (call.logits, call.lists, bias, call.lengths, call.starts)),
        Budget(*do_not_specialize(*call.budget)), call.strength, heads, heads // key_heads, blocks,
        width, call.block_size, device.has_pdl,
    )  # fmt: skip
    return [Launch(centre_logits, batch * heads, args, pdl_options(device.has_pdl))]
