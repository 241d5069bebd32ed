"""The benchmark's main ratios, as the benchmarks page and the README state them."""

import statistics
from typing import Any


def speed_up(case: dict[str, Any], rival: str, ours: str = "sparse_attn") -> float:
    return case["kernels"][rival]["microseconds"] / case["kernels"][ours]["microseconds"]


def headlines(report: dict[str, Any]) -> list[tuple[str, str]]:
    """Each kind of work, and the library's speed at it as multiples of its rivals'."""

    def over(suite: str, case: str, rival: str, ours: str = "sparse_attn") -> str:
        return f"{speed_up(report[suite][case], rival, ours):.2f}×"

    def dense(suite: str) -> str:
        cases = {x: y for x, y in report[suite].items() if "microseconds" in y["kernels"]["cuDNN"]}
        worst = min(cases, key=lambda name: speed_up(cases[name], "cuDNN"))
        usual, causal, least = (over(suite, x, "cuDNN") for x in ("8K", "8K-causal", worst))
        plain, masked = (over(suite, x, "FlashAttention-4") for x in ("8K", "8K-causal"))
        return (
            f"{plain} FlashAttention-4 and {usual} cuDNN; if causal, {masked} and {causal}. "
            f"At worst {least} cuDNN, on the case {worst}"
        )

    def lists(rival: str, *cases: str) -> str:
        forward, backward = (
            statistics.geometric_mean(speed_up(report[suite][case], rival) for case in cases)
            for suite in ("prefill", "prefill_backward")
        )
        return f"{forward:.2f}× {rival} forward, and {backward:.2f}× backward"

    def generating(rival: str, mode: str) -> str:
        return over("generate", "8B-128K", f"stock {rival}, {mode}", f"sparse_attn, {mode}")

    decoding = [speed_up(case, "FlashInfer") for case in report["decode"].values()]
    kittens, flex, cudnn = (
        over("tiles", "18x48x80", rival)
        for rival in ("ThunderKittens, bare kernel", "FlexAttention", "dense cuDNN")
    )
    return [
        (
            "Decoding listed blocks, six shapes",
            f"{statistics.geometric_mean(decoding):.2f}× FlashInfer on the geometric mean, and "
            f"{min(decoding):.2f}× at worst",
        ),
        (
            "A whole decoding step that keeps a tenth of 128K tokens",
            f"{over('step', 'long', 'dense SDPA')} dense SDPA",
        ),
        (
            "Generating at 8B parameters and 128K tokens",
            f"Compiled, {generating('FlexAttention', 'compiled')} the stock model with "
            f"FlexAttention; eager, {generating('SDPA', 'eager')} the stock model",
        ),
        (
            "Its first token, with 15% of the prompt's blocks kept",
            f"{over('first_token', '8B-128K-prompt', 'stock SDPA', 'sparse_attn, 15% kept')} "
            "the stock model",
        ),
        (
            "Lists of blocks of 128 at 64K tokens, on the geometric mean of three cases",
            lists("FlashAttention-4", "128-grouped", "128", "128-uneven"),
        ),
        ("Lists of blocks of 64, at 32K tokens", lists("ThunderKittens", "64")),
        (
            "A list for each of 32K tokens, with 32 query heads on 2 key heads",
            lists("fla", "token-32/2"),
        ),
        ("The same on 8 key heads", lists("dense cuDNN", "token-32/8")),
        (
            "Sliding tiles on 18×48×80",
            f"{kittens} ThunderKittens' kernel, {flex} FlexAttention, {cudnn} dense cuDNN",
        ),
        (
            "Their backward pass",
            f"{over('tiles_backward', '18x48x80', 'FlexAttention')} FlexAttention",
        ),
        ("Dense forward, 8K tokens", dense("forward")),
        ("Dense backward, 8K tokens", dense("backward")),
    ]
