"""What sparse attention costs a model on a text."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm.auto import tqdm

from sparse_attn.integrations.transformers.caches import cache_argument
from sparse_attn.integrations.transformers.passes import Tallies, Tally, announce_drafts
from sparse_attn.integrations.transformers.settings import NAME, Settings
from sparse_attn.integrations.transformers.switch import decoder_of, settings_for
from sparse_attn.runtime import checks

PASSAGE = 32  # tokens. Neighbours' losses rise together, so an error bar counts passages
AT_ONCE = 512  # tokens whose vocabulary logits are held together


@dataclasses.dataclass(frozen=True)
class Perplexity:
    """The scored tokens under one setting. Printing it gives the figures in one line.

    Attributes:
        losses: fp32 ``[2, tokens]``: each token's ``-ln p`` in the dense model, and in the sparse.
        is_best: bool ``[2, tokens]``: whether the token was that model's first choice.
        kept: The share of blocks that the scored tokens kept, in the layers that choose.
        prompt_kept: The same for the tokens before them. It is 1 without ``sparse_prompt``.
    """

    losses: Tensor
    is_best: Tensor
    kept: float
    prompt_kept: float

    @property
    def dense(self) -> float:
        """The dense model's perplexity, which is the exponential of its mean loss."""
        return self.losses[0].mean().exp().item()

    @property
    def sparse(self) -> float:
        """The sparse model's."""
        return self.losses[1].mean().exp().item()

    @property
    def error(self) -> float:
        """The standard error of ``sparse - dense``, over passages of 32 tokens. One gives NaN."""
        rises = self.losses[1] - self.losses[0]
        sums = torch.stack([each.sum() for each in (rises - rises.mean()).split(PASSAGE)])
        if len(sums) < 2:
            return math.nan
        return self.sparse * math.sqrt(len(sums)) * sums.std().item() / len(rises)

    def __repr__(self) -> str:
        return (
            f"perplexity {self.sparse:.3f} sparse, {self.dense:.3f} dense "
            f"({self.sparse - self.dense:+.3f} ± {self.error:.3f} on {self.losses.shape[1]:,} "
            f"tokens); blocks kept: {self.kept:.0%} in decoding, {self.prompt_kept:.0%} in prompts"
        )


@torch.no_grad()
def measure_perplexity(
    model: Any,
    text: str | Tensor | Sequence[str | Tensor],
    tokenizer: Any = None,
    *,
    settings: Sequence[Mapping[str, Any]] | None = None,
    context: int | None = None,
    scored: int = 512,
    progress: bool = True,
) -> Any:
    """Compare a model's sparse and dense perplexity on your own text.

    A loss on a whole sequence would show no harm, since that pass is a prompt. So here the model
    reads the beginning of each text as a prompt, and predicts its last tokens as it would decode
    them: each chooses its own blocks, and reads the keys that the sparse steps before it wrote. The
    dense model is the stock one. ``model`` is left as it was.

    Args:
        model: A language model that :func:`enable` takes.
        text: A string, or token ids ``[tokens]``; or a list of these, for several documents.
        tokenizer: The model's, for strings.
        settings: Several sets of arguments for :func:`enable`, which share the dense passes. The
            default is the model's own, or ``enable``'s defaults if it is not enabled.
        context: A longer text is cut into pieces of so many tokens, and a rest that is no longer
            than ``scored`` is left out. The default is the model's ``max_position_embeddings``.
        scored: So many tokens at the end of each piece are predicted, and at most half of it.
        progress: Show a progress bar.

    Returns:
        A :class:`Perplexity`; with ``settings``, a list of them.
    """
    decoder = decoder_of(model)
    if isinstance(settings, Mapping):
        raise TypeError("settings must be a list of dicts, got one dict")
    if settings is None:
        wanted = [vars(decoder).get("_sparse_attn") or settings_for(decoder)]
    else:
        wanted = [settings_for(decoder, **each) for each in settings]
    scored = checks.integer("scored", scored, 1)
    pieces = list(_pieces(text, tokenizer, context, scored, decoder))
    tallies = [Tallies([], []) for _ in wanted]

    scores = []  # [piece, the dense model and each setting, loss and whether best, token]
    bar = tqdm(total=len(pieces) * (1 + len(wanted)), desc="Perplexity", disable=not progress)
    with _Borrowed(model) as borrowed, bar:
        for ids in pieces:
            found = []
            for each in borrowed.score(ids, min(scored, len(ids) // 2), wanted, tallies):
                found.append(each)
                bar.update()
            scores.append(torch.stack(found))
    dense, *sparse = torch.cat(scores, 2)
    results = [
        Perplexity(
            torch.stack([dense[0], own[0]]), torch.stack([dense[1], own[1]]).bool(),
            _share(tally.steps), _share(tally.prompt),
        )
        for own, tally in zip(sparse, tallies)
    ]  # fmt: skip
    return results[0] if settings is None else results


def _share(tally: Tally) -> float:
    kept, whole = (sum(int(each[i].sum()) for each in tally) for i in (0, 1))
    return kept / whole if whole else 1.0


def _pieces(
    text: Any, tokenizer: Any, context: int | None, scored: int, decoder: Any
) -> Iterator[Tensor]:
    if context is None:
        context = getattr(decoder.config, "max_position_embeddings", checks.MAX_TOKENS)
    context = checks.integer("context", context, 4)
    embeddings = decoder.get_input_embeddings().weight
    documents = [text] if isinstance(text, str) or getattr(text, "ndim", 0) == 1 else text
    if not len(documents):
        raise ValueError("text must hold at least one document")
    for ids in documents:
        if isinstance(ids, str):
            if tokenizer is None:
                raise ValueError("a text that is a string needs the model's tokenizer")
            ids = torch.tensor(tokenizer(ids, verbose=False).input_ids, dtype=torch.int64)
        checks.tensor("text", ids, checks.INDICES, {"tokens": None})
        checks.integer("a text's token count", len(ids), 4)
        is_unknown = (ids < 0) | (ids >= len(embeddings))
        checks.values("text", ids, is_unknown, f"a token id from 0 to {len(embeddings) - 1}")
        first, *others = ids.to(embeddings.device, torch.int64).split(context)
        yield first
        yield from (each for each in others if len(each) > max(scored, 3) or len(each) == context)


class _Borrowed:
    """A model in evaluation mode, whose attention may be switched. Leaving puts all of it back."""

    def __init__(self, model: Any) -> None:
        self.model, self.decoder = model, decoder_of(model)
        self.attention = self.decoder.config._attn_implementation
        self.settings = vars(self.decoder).get("_sparse_attn")
        self.modes = {each: each.training for each in model.modules()}
        undo = vars(self.decoder).get("_sparse_attn_undo")
        self.stock = self.attention if undo is None else undo.implementation

    def __enter__(self) -> "_Borrowed":
        self.model.eval()
        return self

    def __exit__(self, *_: Any) -> None:
        self._use(None)
        if self.settings is not None:
            self.decoder._sparse_attn = self.settings
        self.decoder.set_attn_implementation({"": self.attention})
        for module, is_training in self.modes.items():
            module.training = is_training

    def _use(self, settings: Settings | None) -> None:
        """None is the stock attention."""
        vars(self.decoder).pop("_sparse_attn", None)
        if settings is not None:
            self.decoder._sparse_attn = settings
        self.decoder.set_attn_implementation({"": self.stock if settings is None else NAME})

    def score(
        self, ids: Tensor, scored: int, wanted: list[Settings], tallies: list[Tallies]
    ) -> Iterator[Tensor]:
        """For the dense model and then each setting, [2, scored]: losses, and which are best."""
        prompt, rest = ids[None, : -scored - 1], ids[None, -scored - 1 :]
        baseline = None
        if self.stock == "eager":  # it would hold every pair's logit, so our dense kernels stand in
            layers = tuple(range(len(list(self.decoder.modules()))))
            baseline = settings_for(self.decoder)._replace(dense_layers=layers)
        self._use(baseline)
        cache = self._read(prompt)
        yield self._predict(copy.deepcopy(cache), rest, AT_ONCE)
        for settings, tally in zip(wanted, tallies):
            self._use(settings)
            notes = {"sparse_attn_tallies": tally}
            is_shared = settings.sparse_prompt is None
            own = copy.deepcopy(cache) if is_shared else self._read(prompt, **notes)
            yield self._predict(own, rest, settings.rectify_every or AT_ONCE, **notes)

    def _read(self, prompt: Tensor, **notes: Any) -> Any:
        cache = transformers.DynamicCache(config=self.decoder.config)
        self.model(prompt, **self._given(cache), logits_to_keep=1, **notes)
        return cache

    def _predict(self, cache: Any, ids: Tensor, at_once: int, **notes: Any) -> Tensor:
        found = []
        for inputs, targets in zip(ids[:, :-1].split(at_once, 1), ids[0, 1:].split(at_once)):
            if notes:
                announce_drafts(cache, inputs.shape[1] - 1)
            logits = self.model(inputs, **self._given(cache), **notes).logits[0].float()
            targets = targets.to(logits.device)
            losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
            found.append(torch.stack([losses, logits.argmax(1) == targets]).cpu())
        return torch.cat(found, 1)

    def _given(self, cache: Any) -> dict[str, Any]:
        return cache_argument(self.decoder, cache) | {"use_cache": True}
