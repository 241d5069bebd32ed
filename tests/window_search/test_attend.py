import pytest
import torch

import sparse_attn as sa
from sparse_attn.window_search.attend import attend


@pytest.mark.parametrize("window", [(2, 1, 1), (1, 1, 1)], ids=["dense", "tiles"])
def test_a_text_length_out_of_range_gives_nan_in_its_row(
    device, kernel_and_reference, monkeypatch, window
):
    qkv = sa.testing.random_qkv((3, 8 + 4, 1, 16), dtype=torch.float32, device=device)

    def run(*lengths):
        return attend(*qkv, (2, 2, 2), (1, 2, 2), [window], torch.tensor(lengths, device=device))

    monkeypatch.delenv("SPARSE_ATTN_CHECK", raising=False)
    out = run(-1, 3, 5)
    assert out[[0, 2]].isnan().all()
    assert torch.equal(out[1], run(0, 3, 4)[1])
    monkeypatch.setenv("SPARSE_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match=r"text_lengths\[2\] must be from 0 to 4, got 5"):
        run(0, 3, 5)
