"""The weights that a call with dropout used, written out for tests. No kernel needs this."""

import math

import torch
from torch import Tensor

from sparse_attn.calls import AttentionCall
from sparse_attn.reference.common import masked_logits
from sparse_attn.reference.dense import pair_terms


@torch.no_grad()
def signed_weights(call: AttentionCall) -> Tensor:
    """[B, Hq, Sq, Sk]: exp(logit - the row's maximum), and strictly negative where dropped."""
    q, k, _ = call.qkv()
    if call.q_offsets is None or call.k_offsets is None:
        return _weights(call, slice(None), slice(None))
    q_ends, k_ends = call.q_offsets.tolist(), call.k_offsets.tolist()
    longest_q = max([call.longest_q, *call.q_offsets.diff().tolist()])
    longest_k = max([call.longest_k, *call.k_offsets.diff().tolist()])
    weights = q.new_zeros((*q.shape[:2], longest_q, longest_k))
    for batch in range(call.sequences):
        found = _weights(call, slice(*q_ends[batch : batch + 2]), slice(*k_ends[batch : batch + 2]))
        weights[batch, :, : found.shape[2], : found.shape[3]] = found[0]
    return weights


def _weights(call: AttentionCall, rows: slice, columns: slice) -> Tensor:
    visible, bias, keep = pair_terms(call, rows, columns)
    q, k, _ = [x[: len(visible)] for x in call.qkv()]
    q, k = q[:, :, rows], k[:, :, columns].repeat_interleave(q.shape[1] // k.shape[1], 1)
    logits = masked_logits(q.float(), k.float(), visible, call.scale, bias, call.softcap)
    if logits.numel() == 0 or keep is None:
        return logits.to(q.dtype)
    weights = (logits - logits.amax(-1, keepdim=True)).exp().masked_fill(logits == -math.inf, 0.0)
    least = torch.finfo(q.dtype).smallest_normal * torch.finfo(q.dtype).eps
    return torch.where((keep == 0) & visible, -weights.clamp(min=least), weights).to(q.dtype)
