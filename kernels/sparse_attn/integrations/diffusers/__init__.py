"""Sliding tiles for the Wan and HunyuanVideo transformers of Hugging Face diffusers."""

import reprlib
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from sparse_attn.integrations.diffusers.hooks import Hooks, take_out
from sparse_attn.integrations.diffusers.models import parts_of
from sparse_attn.integrations.diffusers.policies import Calibration, Sparse
from sparse_attn.integrations.ranks import check_group
from sparse_attn.runtime import checks
from sparse_attn.runtime.checks import Triple
from sparse_attn.window_search.geometry import REACH
from sparse_attn.window_search.search import WindowSearch, checked_choices
from sparse_attn.window_search.strategy import WindowStrategy, checked_timesteps

__all__ = ["calibrate", "disable", "enable"]
TRAINING_TIMESTEPS = 1000  # what a scheduler holds until its `set_timesteps` is called


def enable(
    model: Any,
    strategy: WindowStrategy | None = None,
    *,
    reach: Triple | None = None,
    tile: Triple | None = None,
    dense_steps: int = 0,
    dense_layers: int | Collection[int] = 0,
    timesteps: Sequence[float] | Tensor | None = None,
    group: torch.distributed.ProcessGroup | None = None,
) -> None:
    """Put sliding tiles into ``model``, in place. Calling it again replaces the settings.

    Each forward pass finds its canvas from its latent. The weights are not touched, and they can
    be trained. Wan's cross-attention and HunyuanVideo's token refiner stay as they are.

    Args:
        model: A ``WanTransformer3DModel`` or a ``HunyuanVideoTransformer3DModel``.
        strategy: A window for each step, layer and head, in place of ``reach`` and ``tile``.
        reach: On each axis, a query sees at least so many tokens on either side. The default is
            ``(6, 8, 8)``. With the tile ``(6, 8, 8)``, that is the window ``(3, 3, 3)``.
        tile: A tile's size in tokens. The default is, for each canvas, the compact tile of 128
            tokens that gives the reach with the least work.
        dense_steps: The first so many denoising steps are dense.
        dense_layers: The first so many layers are dense; or those with these numbers are.
            HunyuanVideo's single blocks are numbered after its dual ones.
        timesteps: The timestep of each step, such as ``pipeline.scheduler.timesteps`` after a run.
            Each sample then belongs to the step that is nearest its timestep. With None, the steps
            of each video are counted, which training cannot do. A strategy that has timesteps
            finds its windows by those.
        group: A process group whose ranks share each video, as in
            :mod:`sparse_attn.integrations.ulysses`. Each returns the whole output. All must be
            given the same settings and inputs, and any that differ are refused. To train, average
            the gradients over the group.
    """
    parts = parts_of(model)
    layers, heads = len(parts.blocks), model.config.num_attention_heads
    steps = None  # that `timesteps` must have
    if strategy is not None:
        strategy = _checked_strategy(strategy, layers, heads, reach=reach, tile=tile)
        if strategy.timesteps is None and len(strategy.windows) > 1:
            steps = len(strategy.windows)
    schedule = _checked_schedule(timesteps, steps)
    if group is not None:
        check_group(group)
    policy = Sparse(
        strategy,
        REACH if reach is None else checks.triple("reach", reach, least=0),
        None if tile is None else checks.triple("tile", tile),
        checks.integer("dense_steps", dense_steps, 0, len(schedule) if schedule else None),
        _checked_layers(dense_layers, layers),
        schedule,
        group,
    )
    Hooks(model, policy).put_in()


def disable(model: Any) -> None:
    """Give ``model`` back the attention that it had. If it is not enabled, do nothing."""
    take_out(model)


def calibrate(
    model: Any,
    run: Callable[[Any], object],
    prompts: Iterable[Any],
    *,
    tile: Triple | None = None,
    candidates: Sequence[Triple] | None = None,
    progress: bool = True,
) -> WindowSearch:
    """Make a few videos with dense attention, and measure every candidate window on the way.

    The model is left as it was found, enabled or not, even if a run fails.

    Args:
        model: As in :func:`enable`.
        run: Makes one video with ``model`` from one prompt, such as
            ``lambda prompt: pipeline(prompt, output_type="latent")``. Every run must have the same
            canvas and timesteps.
        prompts: The argument of each run.
        tile: As in :class:`sparse_attn.WindowSearch`.
        candidates: The same.
        progress: Show a progress bar. It knows its length once the first run has ended.

    Returns:
        The search, whose :meth:`~sparse_attn.WindowSearch.strategy` goes to :func:`enable`.
    """
    if not callable(run):
        raise TypeError(f"run must be a function of one prompt, got {type(run).__name__}")
    if isinstance(prompts, (str, dict, Tensor)) or not isinstance(prompts, Iterable):
        raise TypeError(
            f"prompts must be a list, with one for each run, got {reprlib.repr(prompts)}"
        )
    checks.option("progress", progress, (False, True))
    prompts, choices = list(prompts), checked_choices(tile, candidates)
    with tqdm(desc="Calibrating", unit=" layers", disable=not progress) as bar, torch.no_grad():
        policy = Calibration(*choices, bar)
        hooks, before = Hooks(model, policy), take_out(model)
        try:
            hooks.put_in()
            for done, prompt in enumerate(prompts, 1):
                policy.end_video()
                with torch.compiler.set_stance("force_eager"):
                    run(prompt)
                bar.total = bar.n * len(prompts) // done
        finally:
            take_out(model)
            if before is not None:
                before.put_in()
    if policy.search is None:
        raise ValueError(f"run must call model, and none of {len(prompts)} runs did")
    policy.search.timesteps = policy.timesteps
    if (missing := policy.search.errors.isnan().all(-1)).any():
        warnings.warn(
            f"{missing.float().mean():.0%} of the heads were skipped, as by a cache, or were not "
            "finite. A strategy will leave them dense.",
            stacklevel=2,
        )
    return policy.search


def _checked_strategy(strategy: Any, layers: int, heads: int, **others: Any) -> WindowStrategy:
    """A copy, checked again: its attributes may have been changed, or may be later."""
    if not isinstance(strategy, WindowStrategy):
        raise TypeError(f"strategy must be a WindowStrategy or None, got {reprlib.repr(strategy)}")
    for name, given in others.items():
        if given is not None:
            raise ValueError(
                f"{name} must be None with a strategy, which fixes it, got {reprlib.repr(given)}"
            )
    strategy = WindowStrategy(strategy.canvas, strategy.tile, strategy.windows, strategy.timesteps)
    if strategy.windows.shape[1:3] != (layers, heads):
        raise ValueError(
            f"strategy must have the model's {layers} layers of {heads} heads, "
            "got {} of {}".format(*strategy.windows.shape[1:3])
        )
    return strategy


def _checked_schedule(timesteps: Any, steps: int | None) -> tuple[float, ...] | None:
    if (schedule := checked_timesteps(timesteps, steps)) is None:
        return None
    if steps is None and len(schedule) >= TRAINING_TIMESTEPS:
        raise ValueError(
            f"timesteps must be those of one video, got {len(schedule)}, as a scheduler has before "
            "a run: call its set_timesteps(num_inference_steps) first"
        )
    if list(schedule) != sorted(schedule, reverse=True):
        raise ValueError(f"timesteps must fall, as in sampling, got {reprlib.repr(schedule)}")
    return schedule


def _checked_layers(dense_layers: Any, layers: int) -> Collection[int]:
    if isinstance(dense_layers, (list, tuple, set, frozenset, range)):
        return {checks.integer("dense_layers", each, 0, layers - 1) for each in dense_layers}
    return range(checks.integer("dense_layers", dense_layers, 0, layers))
