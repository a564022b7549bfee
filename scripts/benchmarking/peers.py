"""Call each library's loss. All are imported late, since any may be missing."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel

from benchmarking.problem import DistillationProblem, Loss, Problem, TrainerProblem

OURS = "vp_xent"
PACKAGES: tuple[str, ...] = (
    "torch",
    "triton",
    "liger-kernel",
    "cut-cross-entropy",
    "megatron-core",
    "quack-kernels",
)
PACKAGES += ("trl",)

MeanLoss = Callable[..., Tensor]  # of a problem's `inputs`


class Peer(NamedTuple):
    load: Callable[[Problem, ProcessGroup], MeanLoss] | dict[str, Any]  # for ours, more options
    alone: bool = True  # runs by default in one process
    shards: bool = False
    needs_gpu: bool = False
    exact: bool = True  # up to rounding: it leaves no term out
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # This encloses both passes.

    def loss(self, problem: Problem, group: ProcessGroup) -> Loss:
        if isinstance(self.load, dict):
            return partial(problem.ours, **self.load)
        _require(problem.settings.plain, "it is run on the plain loss only")
        _require(self.shards or group.size() == 1, "it cannot shard the vocabulary")
        mean = self.load(problem, group)
        _require(problem.hidden.is_cuda or not self.needs_gpu, "it needs a GPU")
        return lambda: mean(*problem.inputs).float() * problem.scale


def _dense(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), target)


def _eager(*_: object) -> MeanLoss:
    return _dense


def _compiled(*_: object) -> MeanLoss:
    return torch.compile(_dense, fullgraph=True, dynamic=False)


def _chunked(*_: object) -> MeanLoss:
    if not hasattr(F, "linear_cross_entropy"):
        raise ModuleNotFoundError("F.linear_cross_entropy came with torch 2.13")
    return partial(F.linear_cross_entropy, options=vars(torch.nn)["LinearCrossEntropyOptions"]())


def _dtensor(problem: Problem, group: ProcessGroup) -> MeanLoss:
    _require_even(problem, group)
    mesh = DeviceMesh.from_group(group, problem.hidden.device.type)

    def mean(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        hidden = DTensor.from_local(hidden, mesh, [Replicate()])
        loss = _dense(hidden, DTensor.from_local(weight, mesh, [Shard(0)]), target)
        assert isinstance(loss, DTensor)
        return loss.to_local()

    return mean


def _liger(*_: object, **options: Any) -> MeanLoss:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return partial(liger_fused_linear_cross_entropy, **options)


def _liger_sharded(problem: Problem, group: ProcessGroup) -> MeanLoss:
    from liger_kernel.transformers.functional import liger_fused_linear_scaled_cross_entropy_tp

    _require_even(problem, group)
    return _averaged(partial(liger_fused_linear_scaled_cross_entropy_tp, tp_group=group), problem)


def _megatron(problem: Problem, group: ProcessGroup) -> MeanLoss:
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy
    from megatron.core.tensor_parallel import layers

    _require_even(problem, group)
    # This is the GEMM of its column-parallel layer, which all-reduces dX during wgrad.
    linear = layers.linear_with_grad_accumulation_and_async_allreduce
    if not problem.weight.requires_grad:
        linear = layers.linear_with_frozen_weight

    def losses(hidden: Tensor, weight: Tensor, target: Tensor) -> Any:
        logits = linear(
            hidden,
            weight,
            bias=None,
            gradient_accumulation_fusion=False,
            allreduce_dgrad=group.size() > 1,
            sequence_parallel=False,
            tp_group=group,
        )
        logits, target = logits.unsqueeze(1), target.unsqueeze(1)  # [sequence, batch]
        return fused_vocab_parallel_cross_entropy(logits, target, group).squeeze(1)

    return _averaged(losses, problem)


def _cce(*_: object, **options: Any) -> MeanLoss:
    from cut_cross_entropy import linear_cross_entropy

    return partial(linear_cross_entropy, **options)


def _quack(problem: Problem, _: object, **options: Any) -> MeanLoss:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    classes, width = problem.weight.shape
    if classes % 128 == 0 and width == 4096:  # its default chunk, which must not equal H there
        options["chunk_size"] = 8192
    return partial(chunked_linear_cross_entropy, **options)


def _averaged(losses: Callable[..., Tensor], problem: Problem) -> MeanLoss:
    weights = problem.valid / problem.valid.sum()
    return lambda *inputs: losses(*inputs).float() @ weights


def _require_even(problem: Problem, group: ProcessGroup) -> None:
    _require(problem.shard.vocab_size % group.size() == 0, "it needs shards of one size")


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise NotImplementedError(otherwise)


PEERS = {
    OURS: Peer({}, shards=True),
    "eager": Peer(_eager),
    "compile": Peer(_compiled),
    "torch-chunked": Peer(_chunked),
    "dtensor": Peer(_dtensor, alone=False, shards=True, context=loss_parallel),
    "liger": Peer(_liger, needs_gpu=True),
    "liger-tuned": Peer(
        partial(_liger, accum_dtype=torch.float32, chunk_mem_const=8), needs_gpu=True
    ),
    "liger-tp": Peer(_liger_sharded, alone=False, shards=True, needs_gpu=True),
    "megatron": Peer(_megatron, shards=True),
    # By default it skips each block of the softmax whose entries are all small.
    "cce": Peer(_cce, needs_gpu=True, exact=False),
    "cce-exact": Peer(partial(_cce, filter_eps=None), needs_gpu=True),
    "quack": Peer(_quack, needs_gpu=True),
    # Unless V is a multiple of 128, its default times dozens of kernels for each GEMM first.
    "quack-untuned": Peer(partial(_quack, tuned=False), alone=False, needs_gpu=True),
}


def _compiled_trainer(problem: Problem, _: object) -> MeanLoss:
    assert isinstance(problem, TrainerProblem)

    def step(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor | None, ...]:
        logprobs = F.linear(hidden, weight).float().log_softmax(1)
        logprob = logprobs.gather(1, target.clamp(min=0)[:, None])[:, 0]
        entropy = -(logprobs.exp() * logprobs).sum(1)
        is_top1 = logprobs.argmax(1) == target if problem.is_sft else None
        return problem.mean_of(logprob, entropy), entropy.detach(), is_top1

    compiled = torch.compile(step, fullgraph=True, dynamic=False)
    return lambda *inputs: cast(Tensor, compiled(*inputs)[0])


def _trl(problem: Problem, _: object) -> MeanLoss:
    from trl.kernels import ChunkedLogProbFunction

    assert isinstance(problem, TrainerProblem)
    outputs = ("entropy", "is_top1") if problem.is_sft else ("entropy",)
    options = 1.0, 32768, None, 1.0, outputs  # Its trainers take that many classes at a time.

    def mean(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        stats = ChunkedLogProbFunction.apply(hidden, weight, None, target.clamp(min=0), *options)
        return problem.mean_of(*stats[:2])

    return mean


TRAINER_PEERS = {
    OURS: Peer({}, shards=True),
    f"{OURS}-stats": Peer({"through_stats": True}, shards=True),
    "trl": Peer(_trl),
    "compile": Peer(_compiled_trainer),
}


def _compiled_distillation(problem: Problem, _: object) -> MeanLoss:
    assert isinstance(problem, DistillationProblem)
    beta = problem.settings.beta

    def divergences(hidden: Tensor, weight: Tensor, _: Tensor) -> Tensor:
        log_s = F.linear(hidden, weight).float().log_softmax(1)
        log_t = F.linear(*problem.teacher).float().log_softmax(1)
        if beta in (0, 1):
            log_p, log_q = (log_s, log_t) if beta else (log_t, log_s)
            return (log_p.exp() * (log_p - log_q)).sum(1)
        log_m = torch.logaddexp(log_t + math.log(beta), log_s + math.log1p(-beta))
        terms = beta * log_t.exp() * (log_t - log_m) + (1 - beta) * log_s.exp() * (log_s - log_m)
        return terms.sum(1)

    return torch.compile(_averaged(divergences, problem), fullgraph=True, dynamic=False)


def _trl_distillation(problem: Problem, _: object) -> MeanLoss:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    assert isinstance(problem, DistillationProblem)
    others = None, *problem.teacher, None, problem.settings.beta
    return _averaged(lambda x, w, _: ChunkedDivergenceFunction.apply(x, w, *others)[0], problem)


def _liger_distillation(problem: Problem, _: object, chunked: bool) -> MeanLoss:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss
    from liger_kernel.transformers import LigerFusedLinearJSD

    assert isinstance(problem, DistillationProblem)
    beta = problem.settings.beta
    loss = LigerFusedLinearJSDLoss(0.0, 1.0, beta) if chunked else LigerFusedLinearJSD(beta)
    return lambda hidden, weight, target: loss(hidden, weight, *problem.teacher, target)


DISTILLATION_PEERS = {
    OURS: Peer({}, shards=True),
    "trl": Peer(_trl_distillation),
    "liger": Peer(partial(_liger_distillation, chunked=False), needs_gpu=True),
    "liger-chunked": Peer(partial(_liger_distillation, chunked=True), needs_gpu=True),
    "compile": Peer(_compiled_distillation),
}


def _dense_on_logits(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


def _liger_on_logits(*_: object) -> MeanLoss:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return partial(liger_cross_entropy)


def _megatron_on_logits(problem: Problem, group: ProcessGroup) -> MeanLoss:
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    _require_even(problem, group)

    def losses(logits: Tensor, target: Tensor) -> Any:
        logits, target = logits.unsqueeze(1), target.unsqueeze(1)  # [sequence, batch]
        return fused_vocab_parallel_cross_entropy(logits, target, group).squeeze(1)

    return _averaged(losses, problem)


LOGITS_PEERS = {
    OURS: Peer({}, shards=True),
    f"{OURS}-inplace": Peer({"inplace_backward": True}, shards=True),
    "eager": Peer(lambda *_: _dense_on_logits),
    "compile": Peer(lambda *_: torch.compile(_dense_on_logits, fullgraph=True, dynamic=False)),
    "liger": Peer(_liger_on_logits, needs_gpu=True),
    "megatron": Peer(_megatron_on_logits, shards=True),
}
