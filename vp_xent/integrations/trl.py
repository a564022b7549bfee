"""Put the fused head under trl's trainers. Every formula of a loss remains trl's own.

SFT, DPO, KTO and GRPO pass the head's whole weight to one private autograd function, and
distillation to another. The two classes here stand in for those.
"""

import importlib
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from vp_xent import Teacher, VocabShard, linear_distillation_loss, linear_token_stats
from vp_xent.config import Operands
from vp_xent.integrations._globals import GlobalPatch

__all__ = ["patch", "unpatch"]

_PATCH = GlobalPatch("trl", "1.20 and 1.21")
_OUTPUTS = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
_NO_MASS = -1e30  # A logsumexp over nothing but -inf would have a gradient of NaN.


def patch(**options: Any) -> None:
    """Replace trl's two kernels with vp_xent's in this process, for existing trainers too.

    Args:
        options: `memory_budget`, `host_sync` and `backend`, as in `linear_cross_entropy`. A second
            call keeps the options that it does not name.

    Raises:
        RuntimeError: if the installed trl's kernels take other parameters than a tested release's.
    """
    utils = importlib.import_module("trl.trainer.utils")
    _PATCH.require(utils, "_ChunkedLogProbFunction", "forward", _LogProbs.apply)
    distillation = importlib.import_module("trl.trainer.distillation_trainer")
    _PATCH.require(distillation, "ChunkedDivergenceFunction", "forward", _Divergence.apply)
    seams = [
        (utils, "_ChunkedLogProbFunction", _LogProbs),
        (distillation, "ChunkedDivergenceFunction", _Divergence),
    ]
    _PATCH.apply(seams, options)


def unpatch() -> None:
    """Give trl its own kernels back."""
    _PATCH.undo()


class _LogProbs:
    @staticmethod
    def apply(
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1.0,
        outputs: tuple[str, ...] = _OUTPUTS,
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor | None, ...]:
        """Return the targets' log-probabilities, [N], the four `_OUTPUTS`, and those of score_ids.

        `support_ids` and `score_ids` are [N, K], padded with -1. With a support, both kinds of
        log-probability are normalised over it. The head's rows from `vocab_size` on are padding.
        """
        if unknown := set(outputs) - {"log_probs", *_OUTPUTS}:
            raise RuntimeError(f"vp_xent cannot compute trl's {sorted(unknown)}: call unpatch()")
        support_ids = None if support_ids is None else _distinct(support_ids)
        given = [ids for ids in (support_ids, score_ids) if ids is not None]
        hidden, weight, bias = _operands(hidden, weight, bias)
        stats = linear_token_stats(
            hidden,
            weight,
            targets,
            shard=None if vocab_size is None else VocabShard.gather(len(weight), None, vocab_size),
            bias=bias,
            temperature=temperature,
            softcap=final_logit_softcapping,
            logit_scale=logit_scale,
            candidates=torch.cat(given, 1) if given else None,
            entropy="entropy" in outputs,
            log_sum_sq_prob="log_sum_sq_probs" in outputs,
            mean_logit="mean_logits" in outputs,
            is_top1="is_top1" in outputs,
            **_PATCH.options,
        )
        logprobs, scores = stats.logprob, stats.candidate_logprobs
        if support_ids is not None and scores is not None:
            support, scores = scores.clamp(min=_NO_MASS).tensor_split([support_ids.shape[1]], 1)
            others = support.masked_fill(support_ids == targets[:, None], _NO_MASS).logsumexp(1)
            logprobs = F.logsigmoid(logprobs - others)  # This is exact for a confident target.
            scores = scores - support.logsumexp(1, keepdim=True)
        scores = None if score_ids is None else cast(Tensor, scores).masked_fill(score_ids < 0, 0)
        logged = stats.log_sum_sq_prob, stats.mean_logit, stats.is_top1
        return logprobs, stats.entropy, *logged, scores


class _Divergence:
    @staticmethod
    def apply(
        student_hidden: Tensor,
        student_weight: Tensor,
        student_bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        beta: float,
        temperature: float = 1.0,
        student_logit_scale: float = 1.0,
        student_final_logit_softcapping: float | None = None,
        teacher_logit_scale: float = 1.0,
        teacher_final_logit_softcapping: float | None = None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return each token's divergence, [N], and the student's entropy."""
        gathered = importlib.import_module("trl.trainer.utils").maybe_gather_lm_head_ctx
        with gathered(student_weight, student_bias), gathered(teacher_weight, teacher_bias):
            hidden, weight, bias = _operands(student_hidden, student_weight, student_bias)
            teacher = Teacher(
                *_operands(teacher_hidden, teacher_weight, teacher_bias),
                logit_scale=teacher_logit_scale,
                softcap=teacher_final_logit_softcapping,
            )
            out = linear_distillation_loss(
                hidden,
                weight,
                hidden.new_zeros(len(hidden), dtype=torch.int64),
                teacher,
                beta=beta,
                temperature=temperature,
                entropy=True,
                vocab_size=vocab_size,
                bias=bias,
                logit_scale=student_logit_scale,
                softcap=student_final_logit_softcapping,
                reduction="none",
                **_PATCH.options,
            )
        return out.loss, out.entropy


def _operands(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Operands:
    """Cast as trl does: to autocast's dtype, or else to that of `hidden`.

    A view keeps the gathered values until backward, though ZeRO-3 empties the parameter itself.
    """

    def cast_view(parameter: Tensor) -> Tensor:
        view = parameter.view_as(parameter)
        return view if torch.is_autocast_enabled(hidden.device.type) else view.to(hidden.dtype)

    return Operands(hidden, cast_view(weight), None if bias is None else cast_view(bias))


def _distinct(ids: Tensor) -> Tensor:
    """Turn the repeats in each row into padding, since a support is a set."""
    ids = ids.sort(1).values
    return ids.masked_fill(F.pad(ids[:, 1:] == ids[:, :-1], (1, 0)), -1)
