"""What the random tests draw: sizes, dtypes, memory layouts, and in a third of them bad values."""

import math
import random

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import sparse_attn as sa
from sparse_attn.runtime.device import describe
from sparse_attn.testing import assert_accurate, check, random_qkv, references
from tests.fuzz.guards import POISON

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOATS = [torch.float16, torch.bfloat16, torch.float32]
HEAD_SIZES = [64, 128, 1, 8, 16, 40, 59, 96, 160, 256]
ALIGNED = ["contiguous", "heads first", "padded"]  # the layouts that TMA can take
LAYOUTS = [*ALIGNED, "shifted", "strided", "reversed"]
# Each of the large ones wraps around to a small number in some int32 product or cast.
JUNK = {torch.int32: [-1, -7, -(2**31), 2**31 - 1, 2**28 + 2, 2**26 + 1]}
JUNK[torch.int64] = [*JUNK[torch.int32], 2**32 + 1, -(2**32) + 1, 2**62]


class Case:
    """One random call. What is `compiled` stays for all the cases of an example.

    A GPU takes seconds to compile a kernel and milliseconds to run it, so it runs each on several.
    """

    def __init__(self, data, kept):
        self.data, self.kept = data, kept
        self.random = random.Random(self.number("seed", 0, 2**32))
        self.is_hopper = False
        self.has_bad_values = self.choice("bad values", [False, False, True])

    def compiled(self, name, choices):
        if name not in self.kept:
            self.kept[name] = self.choice(name, choices)
        return self.kept[name]

    def has(self, name):
        return self.compiled(name, [False, True])

    def choice(self, name, choices):
        return self.data.draw(st.sampled_from(list(choices)), label=name)

    def number(self, name, least, most):
        return self.data.draw(st.integers(least, most), label=name)

    def length(self, name, most):
        """A count of tokens, as often as not at the edge of some tile."""
        edges = [n for tile in (64, 128, 16, 256) for n in (tile + 1, tile, tile - 1) if n <= most]
        return self.data.draw(
            st.sampled_from([*edges, most, 1, 0]) | st.integers(0, most), label=name
        )

    def backend(self):
        """Under "hopper", later draws keep to what that back end takes."""
        has_hopper = describe(torch.empty(0, device=DEVICE).device).is_hopper
        name = self.compiled("backend", ["triton", "hopper"] if has_hopper else ["triton"])
        self.is_hopper = name == "hopper"
        return sa.backend(name)

    def dtype(self):
        return self.compiled("dtype", FLOATS[:2] if self.is_hopper else FLOATS)

    def head_sizes(self):
        sizes = HEAD_SIZES[:2] if self.is_hopper else HEAD_SIZES
        size = self.compiled("D", sizes)
        return size, self.compiled("Dv", [size] * len(sizes) + sizes)

    def window(self):
        sides = [-1, 0, 1, 17, 64, 130, 2**40]
        return self.choice("left", sides), self.choice("right", sides)

    def floats(self, name, shape, dtype, gain=1.0):
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        return self.laid_out(name, (gain * torch.randn(shape, generator=generator)).to(dtype))

    def index_dtype(self):
        return self.compiled("index dtype", JUNK)

    def junk(self):
        return self.random.choice(JUNK[self.index_dtype()])

    def indices(self, name, values, shape):
        return self.laid_out(name, torch.tensor(values, dtype=self.index_dtype()).view(shape))

    def in_range_or_junk(self, name, shape, most, least=0, holes=0.0):
        """Junk is a bad value, except in that share of `holes`, which are negative."""

        def one():
            if self.has_bad_values and self.random.random() < 0.2:
                return self.random.choice([self.junk(), most + 1])
            if self.random.random() < holes:
                return min(self.junk(), -1)
            return self.random.choice([most, *(self.random.randint(least, most) for _ in range(3))])

        return self.indices(name, [one() for _ in range(math.prod(shape))], shape)

    def laid_out(self, name, x):
        """x on the device, as a view of a buffer whose other entries must not be used."""
        choices = ALIGNED if self.is_hopper and name in ("q", "k", "v") else LAYOUTS
        layout, axes = self.compiled(f"layout of {name}", choices), list(range(x.ndim))
        if layout == "contiguous" or not x.ndim:
            return x.to(DEVICE)
        order = {"heads first": axes[-2::-1] + axes[-1:], "reversed": axes[::-1]}.get(layout, axes)
        first, step, spare = {"padded": (8, 1, 16), "shifted": (1, 1, 3), "strided": (0, 2, 1)}.get(
            layout, (0, 1, 0)
        )
        *outer, last = x.permute(order).shape
        buffer = x.new_empty(
            (*(n + (spare > 0) for n in outer), last * step + spare), device=DEVICE
        )
        if not x.is_floating_point():
            buffer.fill_(3)  # an index that does harm
        elif buffer.numel():
            buffer.flatten().view(torch.uint8).fill_(POISON)
        inside = buffer[(*map(slice, outer), slice(first, first + last * step, step))]
        return inside.permute([order.index(axis) for axis in axes]).copy_(x)


def poison_unseen(attend, q, k, v, *args, **options):
    """Write NaN over each key and value that no query sees. The reference says which they are."""
    zeros = [x.new_zeros((*x.shape[:-1], 1), dtype=torch.float64) for x in (q, k, v)]
    with sa.backend("torch"):
        out = attend(*zeros[:2], zeros[2].requires_grad_(), *args, **options)
    weights = torch.autograd.grad(out.sum(), zeros[2])[0] if out.requires_grad else 0 * zeros[2]
    for x in (k, v):
        x.copy_(x.float().masked_fill(weights == 0, math.nan))


def outside(most, *tables, least=0):
    """[B]: the rows in which some table has a number out of this range."""
    wrong = [(x < least) | (x > most) for x in tables if x is not None]
    return torch.stack([x.flatten(1).any(1) if x.ndim > 1 else x for x in wrong]).any(0)


def spread_to(mask, x):
    return mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim)).expand_as(x)


def check_right_or_nan(is_bad, call, *args, **options):
    """The accuracy rule, which excuses NaN where `is_bad`, on the results' first axes, is set."""

    def results(*args, **options):
        found = call(*args, **options)
        return [found] if isinstance(found, torch.Tensor) else found

    excused = [x.isnan() & spread_to(is_bad, x) for x in results(*args, **options)]

    def without_nan(*args, **options):
        found = [x.masked_fill(nan, 0) for x, nan in zip(results(*args, **options), excused)]
        return found if len(found) > 1 else found[0]

    check(without_nan, *args, **options)


def judge_with_others(found, call, q, *args, **options):
    """The accuracy rule for a result that may have very few entries.

    The rule compares two largest errors, and among a few, PyTorch's can be tiny by luck. So a
    result that misses is judged again as one of 32, whose other queries are drawn afresh.
    The reference must have NaN in the same places.
    """

    def judge(*results):
        assert all(torch.equal(x.isnan(), results[0].isnan()) for x in results)
        assert_accurate(*(x.masked_fill(x.isnan(), 0) for x in results))

    try:
        judge(found, *references(call, q, *args, **options))
    except AssertionError:
        others = [random_qkv(q.shape, dtype=q.dtype, device=DEVICE, seed=n)[0] for n in range(31)]
        results = [found, *(call(x, *args, **options) for x in others)]
        expected = zip(*(references(call, x, *args, **options) for x in (q, *others)))
        judge(*map(torch.stack, (results, *expected)))


def random_cases(test):
    """Turn `test(case)` into a seeded test. `--random-cases` says how many cases it runs."""

    @pytest.mark.random
    def run(shard, pytestconfig):
        cases, shards = pytestconfig.getoption("random_cases"), shard[1]
        repeats = 10 if DEVICE == "cuda" and cases >= 100 else 1

        @hypothesis.seed(pytestconfig.getoption("random_seed") * shards + shard[0])
        @hypothesis.settings(
            max_examples=-(-cases // (shards * repeats)), deadline=None, database=None,
            suppress_health_check=list(hypothesis.HealthCheck), report_multiple_bugs=False,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink][: 1 + (DEVICE == "cpu")],
        )  # fmt: skip
        @hypothesis.given(st.data())
        def example(data):
            kept = {}
            for _ in range(repeats):
                test(Case(data, kept))

        example()

    return run
