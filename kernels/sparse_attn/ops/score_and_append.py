"""One launch in which some programs score the min/max summaries while others append a token.

Neither kind waits for the other. So a scoring program may see its row with or without the new
token, and the score of that token's block is junk. The caller must force that block.
"""

import triton
import triton.language as tl

from sparse_attn.calls import AppendCall, ScoreCall
from sparse_attn.decoding.append import append_tokens, plan_append
from sparse_attn.runtime.device import Device
from sparse_attn.runtime.launch import DoNotSpecialize, Launch
from sparse_attn.selection.scores import plan_scores, score_summaries


@triton.jit
def score_and_append(appending, scoring, appenders, APPEND: tl.constexpr, SCORE: tl.constexpr):
    if tl.program_id(0) < appenders:
        append_tokens(*appending, APPEND)
    else:
        score_summaries(*scoring, SCORE, appenders)


def plan_append_and_scores(call: AppendCall, results: None, device: Device) -> list[Launch]:
    """The append's launches. If the call has `scores`, the last one fills those too."""
    *earlier, append = plan_append(call, results, device)
    if call.scores is None or call.q is None or call.extremes is None:
        return [*earlier, append]
    scoring = ScoreCall(call.q, call.extremes, None, call.block_size, call.ends, None, call.scale)
    (score,) = plan_scores(scoring, (call.scores, call.scores), device)
    configs, programs = (append.args[-1], score.args[-2]), append.programs + score.programs
    args = append.args[:-1], score.args[:-2], DoNotSpecialize(append.programs), *configs
    return [*earlier, Launch(score_and_append, programs, args, score.options)]
