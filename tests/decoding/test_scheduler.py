import pytest
import torch
import triton
import triton.language as tl

import sparse_attn as sa
from sparse_attn.decoding import plan
from sparse_attn.decoding.scheduler import assign_split, split_scheduler
from sparse_attn.testing import check, random_blocks, random_qkv


@triton.jit(do_not_specialize=["peers", "splits"])
def assign_every_split(steps, found, peers, splits):
    index = tl.program_id(0)
    peer, first, count = assign_split(tl.load(steps + tl.arange(0, 32)), peers, index, splits)
    tl.store(found + 3 * index, peer)
    tl.store(found + 3 * index + 1, first)
    tl.store(found + 3 * index + 2, count)


@pytest.mark.parametrize(
    ("steps", "splits", "counts"),
    [
        ([7, 7, 7], 5, [5, 5, 5]),
        ([0, 0], 2, [2, 2]),
        ([99, 0, 0, 0], 3, [9, 1, 1, 1]),
        ([9, 29, 59], 4, [2, 4, 6]),
        (32 * [2**26], 3, 32 * [3]),
        (31 * [0] + [2**26], 2, 31 * [1] + [33]),
    ],
)
def test_each_row_gets_consecutive_splits_by_its_work(device, steps, splits, counts):
    found = torch.empty(len(steps) * splits, 3, dtype=torch.int32, device=device)
    padded = torch.tensor((steps + 32 * [5])[:32], dtype=torch.int32, device=device)
    assign_every_split[(len(found),)](padded, found, len(steps), splits)
    offsets = [[row, sum(counts[:row]), count] for row, count in enumerate(counts)]
    assert found.tolist() == [each for each in offsets for _ in range(each[2])]


@pytest.mark.parametrize(("batch", "peers"), [(2, 2), (32, 32), (33, 17), (100, 25)])
def test_groups_of_peers_are_about_equal(batch, peers):
    assert split_scheduler(batch, torch.empty(0)).peers == peers


@pytest.fixture
def three_splits(monkeypatch, fresh_plans):
    monkeypatch.setattr(plan, "choose_splits", lambda *_, **__: 3)


@pytest.mark.parametrize("lengths", [(900, 0, 70, 3), 11 * (2, 300, 0)], ids=["one group", "two"])
@pytest.mark.parametrize("kind", ["every block", "counts", "window"])
def test_uneven_rows(device, three_splits, lengths, kind):
    batch, tokens = len(lengths), (2,) * (kind == "window")
    qkv = random_qkv((batch, *tokens, 4, 64), (batch, max(lengths), 2, 64), device=device)
    lengths = torch.tensor(lengths, device=device)
    options = dict(sinks=torch.arange(4.0, device=device), return_lse=True)
    if kind == "counts":
        options |= dict(blocks=random_blocks(lengths, 2, 12), block_counts=lengths // 80)
    if kind == "window":
        options |= dict(window=(400, 0), starts=lengths // 7)
    check(sa.decode, *qkv, lengths, **options)


def test_even_rows_have_the_bits_of_a_fixed_count(device, three_splits):
    qkv = random_qkv((3, 4, 64), (3, 700, 1, 64), device=device)
    lengths = torch.full((3,), 700, device=device)
    assert torch.equal(sa.decode(*qkv, lengths), sa.decode(*qkv, lengths, num_splits=3))


def test_long_uneven_rows_have_splits_to_share():
    work = dict(batch=99, key_heads=4, keys=8192, multiprocessors=132)
    assert sa.choose_splits(**work) == 1
    assert sa.choose_splits(**work, uneven=True) >= 3
