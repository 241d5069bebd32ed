import pytest
import torch

import sparse_attn as sa
from sparse_attn.prefill.lists import PADDING, sort_lists
from sparse_attn.prefill.short_lists import SHORT_LIST
from tests.prefill.lists import messy_lists


@pytest.mark.parametrize("width", [0, 1, 16, 37, SHORT_LIST, SHORT_LIST + 1])
def test_the_kernel_sorts_as_pytorch_does(device, width):
    blocks = messy_lists(device, (2, 5, 3, 2 * width), width).transpose(1, 2)[..., ::2]
    found, expected = sa.prepare_blocks(blocks, block_size=64), sort_lists(blocks, 64, 64)
    assert torch.equal(found.blocks, expected.blocks) and torch.equal(found.counts, expected.counts)
    is_listed = found.blocks < PADDING
    assert torch.equal(found.order[is_listed], expected.order[is_listed])
    assert (found.order.sort().values == torch.arange(width, device=device)).all()


@pytest.mark.usefixtures("kernel_and_reference")
def test_holes_repeats_and_huge_entries(device):
    blocks = torch.tensor([[[[3, 2**32 + 1, 0, -1, 3, -(2**40), 2]]]], device=device)
    found = sa.prepare_blocks(blocks, block_size=64)
    assert found.blocks.flatten().tolist() == [0, 2, 3, *4 * [PADDING]]
    assert found.order.flatten()[:3].tolist() == [2, 6, 0] and found.counts.item() == 3
