"""`WindowSearch`: how far each candidate window moves each head's output."""

import math
import reprlib
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_attn.ops.sliding_tile import checked_tiles
from sparse_attn.runtime import checks
from sparse_attn.runtime.checks import Triple
from sparse_attn.window_search import geometry
from sparse_attn.window_search.attend import attend
from sparse_attn.window_search.strategy import WindowStrategy

ALL = checks.MAX_TOKENS
REACHES = (
    (2, 8, 8), (6, 8, 8), (6, 16, 16),  # neighbourhoods
    (0, ALL, ALL), (2, ALL, ALL),  # whole frames
    (ALL, 0, 0), (ALL, 8, 8), (ALL, 0, ALL), (ALL, ALL, 0),  # a patch, a row or a column, all along
)  # fmt: skip


class WindowSearch:
    """Measures candidate windows against dense attention, for each step, layer and head.

    :func:`sparse_attn.integrations.diffusers.calibrate` fills one from a pipeline. For another
    model, call :meth:`observe` in place of its attention.

    Args:
        canvas: ``(T, H, W)``, the video's size in tokens.
        tile: A tile's size in tokens. The default is one that suits the canvas.
        candidates: Windows in tiles, which need a ``tile``. The default is up to nine: three
            neighbourhoods, two runs of whole frames, and four that span all of time.

    The arguments stay as attributes. ``candidates`` is cut to the canvas, cheapest first.
    """

    def __init__(
        self, canvas: Triple, tile: Triple | None = None, candidates: Sequence[Triple] | None = None
    ) -> None:
        self.canvas = canvas = checks.triple("canvas", canvas)
        tile, candidates = checked_choices(tile, candidates)
        self.tile = tile = tile or geometry.choose_tile(canvas)
        self._full = geometry.full_window(canvas, tile)
        if candidates is None:
            windows = {geometry.window_for(each, canvas, tile) for each in REACHES} - {self._full}
        else:
            windows = {geometry.cut(each, canvas, tile) for each in candidates}
        self.candidates = sorted(
            windows or [self._full], key=lambda each: (geometry.pairs(canvas, tile, each), each)
        )
        self.timesteps: list[float] | None = None  # handed on to the strategy
        # For each step and layer, [heads, 1 + candidates]: the dense output's, then each error's.
        self._squares: dict[tuple[int, int], Tensor] = {}

    @torch.no_grad()
    def observe(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        step: int = 0,
        layer: int = 0,
        text_lengths: int | Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """Run dense attention and every candidate, and record how they differ on the video.

        The tensors are as in :func:`sliding_tile_attention`, in ``"bshd"`` and raster order. Calls
        for the same step and layer are pooled. This waits for the device.

        Returns:
            The dense output, for the model to go on with. It has no gradient.
        """
        place = checks.integer("step", step, 0), checks.integer("layer", layer, 0)
        checked_tiles(q, k, v, self.canvas, self.tile, self._full, text_lengths, scale=scale)
        heads = len(next(iter(self._squares.values()))) if self._squares else q.shape[2]
        if len(q) == 0:  # it would measure no error under any window
            raise ValueError("q must have a sample to observe, got an empty batch")
        if q.shape[2] != heads:
            raise ValueError(f"q must have {heads} heads, as before, got {q.shape[2]}")

        def run(window: Triple) -> Tensor:
            return attend(q, k, v, self.canvas, self.tile, [window], text_lengths, scale)

        dense = run(self._full)
        squares = [self._square(dense), *(self._square(run(w) - dense) for w in self.candidates)]
        self._squares[place] = torch.stack(squares, 1).cpu() + self._squares.get(place, 0.0)
        return dense

    def _square(self, x: Tensor) -> Tensor:
        video, dtype = x[:, : math.prod(self.canvas)], torch.promote_types(x.dtype, torch.float32)
        return torch.linalg.vector_norm(video, dim=3, dtype=dtype).double().square().sum((0, 1))

    @property
    def errors(self) -> Tensor:
        """``|out - dense| / |dense|`` in the 2-norm, as ``[steps, layers, heads, candidates]``.

        It is NaN where nothing was observed, or where an output was not finite.
        """
        if not self._squares:
            raise ValueError("the search has observed nothing yet")
        steps, layers = (1 + max(numbers) for numbers in zip(*self._squares))
        steps = max(steps, len(self.timesteps or ()))  # a cache may have skipped the last ones
        some = next(iter(self._squares.values()))
        squares = some.new_full((steps, layers, *some.shape), math.nan)
        for place, each in self._squares.items():
            squares[place] = each
        dense, missed = squares[..., :1], squares[..., 1:]
        return (missed / dense).sqrt().masked_fill(missed == 0, 0.0)

    def strategy(self, budget: float | None = 0.05) -> WindowStrategy:
        """Choose each head's window. One search serves any number of budgets.

        Args:
            budget: The largest error allowed. A head gets the cheapest candidate within it, and
                stays dense if there is none. None is FastVideo's rule, which has no bound: a head
                gets the candidate that is closest to dense, however far that is. A head whose
                errors are NaN stays dense either way.
        """
        budget, errors = checks.optional_number("budget", budget), self.errors
        if budget is None:
            fits = errors <= errors.nan_to_num(math.inf).amin(-1, keepdim=True)
        elif budget >= 0:
            fits = errors <= budget
        else:
            raise ValueError(f"budget must be at least 0, or None, got {budget}")
        cheapest = torch.nn.functional.pad(fits, (0, 1), value=True).int().argmax(-1)
        windows = cheapest.new_tensor([*self.candidates, self._full])[cheapest]
        return WindowStrategy(self.canvas, self.tile, windows, self.timesteps)


def checked_choices(
    tile: Triple | None, candidates: Sequence[Triple] | None
) -> tuple[Triple | None, list[Triple] | None]:
    """Check the arguments of a search that do not depend on its canvas."""
    tile = None if tile is None else checks.triple("tile", tile)
    if candidates is None:
        return tile, None
    if tile is None:
        raise ValueError("candidates are counted in tiles, so they need a tile, got None")
    if not isinstance(candidates, (list, tuple)) or not candidates:
        raise ValueError(
            f"candidates must be a list of windows, or None, got {reprlib.repr(candidates)}"
        )
    return tile, [checks.triple(f"candidates[{i}]", each) for i, each in enumerate(candidates)]
