import pytest
import torch

from sparse_attn.bench import prefill, prefill_rivals
from tools.targets import TARGETS


@pytest.mark.parametrize(
    "case",
    [
        prefill.Case(512, 2, 1, 128, 128, 1, uneven=True, head_size=16),
        prefill.Case(32, 2, 1, 8, 1, 3, True, head_size=16),
    ],
    ids=["blocks", "tokens"],
)
def test_our_entries_are_checked_and_a_wrong_one_is_refused(device, monkeypatch, case):
    monkeypatch.setattr(prefill, "CHECKED", min(256, case.tokens // 2))
    work = prefill.Workload(case, device)
    assert prefill.enter_forward(work, prefill.ours)[1] > 0
    assert prefill.enter_backward(work, prefill.ours)[1] > 0
    with pytest.raises(AssertionError):
        prefill.enter_forward(work, lambda work: lambda q, k, v: q)


def test_causal_lists_and_their_flops(device):
    work = prefill.Workload(prefill.Case(512, 2, 1, 128, 128, 3, causal=True), device)
    mask = prefill_rivals._block_mask(work, 128)
    assert torch.equal(mask, mask.tril()) and mask[0, 0].sum(1).tolist() == [1, 2, 3, 3]
    assert work.flops == 4 * 128 * 2 * (9 - 4 / 2) * 128**2


def test_blocks_of_64_are_timed_on_each_back_end_that_the_device_has():
    def backends(case, target):
        makers = prefill.contenders(prefill.CASES[case], TARGETS[target].device, is_backward=True)
        return [x.keywords["backend"] for name, x in makers.items() if "sparse_attn, " in name]

    assert backends("64", "sm_90") == ["triton"]
    assert backends("64", "sm_89") == backends("128", "sm_90") == []
