"""Whether tensors share memory, from their addresses and strides."""

from torch import Tensor


def _axes(x: Tensor) -> list[tuple[int, int]]:
    """The (stride, size) of each axis that has more than one entry."""
    return [(stride, size) for stride, size in zip(x.stride(), x.shape) if size > 1]


def _reach(axes: list[tuple[int, int]]) -> int:
    """How far the last entry is from the first."""
    return sum([stride * (size - 1) for stride, size in axes])


def overlaps_itself(x: Tensor) -> bool:
    """Whether some axis steps into the span of those with smaller strides, as after `expand`."""
    axes = _axes(x)
    return x.numel() > 0 and any(
        stride <= _reach([other for j, other in enumerate(axes) if j != i and other[0] <= stride])
        for i, (stride, _) in enumerate(axes)
    )


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Exact for views with the same strides, such as the halves of one buffer. Else it is safe."""
    if a.is_meta:  # a stand-in, whose plan will test the real tensors
        return False
    distance, remainder = divmod(b.data_ptr() - a.data_ptr(), a.element_size())
    if not (a.numel() and b.numel() and -_reach(_axes(b)) <= distance <= _reach(_axes(a))):
        return False
    if remainder or a.stride() != b.stride():
        return True
    return _is_sum(distance, sorted(zip(a.stride(), a.shape, b.shape), reverse=True))


def _is_sum(distance: int, axes: list[tuple[int, ...]]) -> bool:
    """Whether an index of a, less one of b, moves so far. axes: (stride, a's size, b's size)."""
    if not axes:
        return distance == 0
    (stride, a_size, b_size), rest = axes[0], axes[1:]
    if stride == 0:
        return distance == 0
    slack = _reach([(each, max(sizes)) for each, *sizes in rest])
    least, most = -((slack - distance) // stride), (distance + slack) // stride
    steps = range(max(least, 1 - b_size), min(most, a_size - 1) + 1)
    return any(_is_sum(distance - step * stride, rest) for step in steps)
