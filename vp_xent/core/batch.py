"""The tokens of one call: their compaction, their options, and the header that opens the call."""

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from vp_xent import options
from vp_xent.config import LossConfig, Operands, Shapes, Targets, acc_dtype_of
from vp_xent.core.sequence import Windows
from vp_xent.distributed import collectives, rank_check, tags
from vp_xent.distributed.rank_check import Header
from vp_xent.distributed.signatures import signature_of
from vp_xent.kernels import selection
from vp_xent.kernels.api import Backend, Epilogue, IndexedRows, Tokens, cut
from vp_xent.kernels.drift import STAMP_SIZE
from vp_xent.kernels.selection import WORST_FIRST, load_backend, running_backend

_SMALL_CAP = 50  # Up to this cap, the faster tanh moves a logit by at most about 1e-5.


class Batch:
    """Holds a call's compacted tokens, its settings and its backend. It never changes."""

    def __init__(
        self, targets: Targets, config: LossConfig, backend: Backend, tokens: Tokens
    ) -> None:
        self.targets, self.config, self.backend = targets, config, backend
        self.num_tokens, self.acc_dtype = tokens.size, acc_dtype_of(config.dtype)
        self.group = collectives.resolve(config.group)
        self.num_ranks = len(config.bounds) - 1
        # These are this rank's real classes. Its padding is never read.
        self.vocab_start = min(config.bounds[config.rank], config.vocab_size)
        self.local_vocab = min(config.bounds[config.rank + 1], config.vocab_size) - self.vocab_start

        self.epilogue = Epilogue(
            softcap_scale=None if config.softcap is None else config.logit_scale / config.softcap,
            small_cap=config.softcap is not None and _has_small_cap(targets, config),
            stores_shifted=config.label_smoothing > 0 or config.entropy_requires_grad,
            extra=config.has_extra_stats,
            entropy_sum=config.entropy and config.has_extra_stats,
            logit_sum=config.mean_logit or config.label_smoothing > 0,
            square_sum=config.log_sum_sq_prob,
            max_logit=config.is_top1 or config.top_k > 0,
            logits=config.top_k > 0 or targets.teacher_weight is not None,
        )
        self.class_weight = targets.class_weight  # of the whole vocabulary
        if self.class_weight is not None:
            self.class_weight = self.class_weight.to(self.acc_dtype).contiguous()

        scale = (config.softcap or config.logit_scale) / config.temperature
        if targets.temperatures is not None:
            temperatures = self.compact(targets.temperatures.to(self.acc_dtype), tokens)
            tokens = tokens._replace(logit_scale=scale / temperatures)
        elif config.softcap or scale != 1:
            tokens = tokens._replace(logit_scale=self.empty(tokens.size).fill_(scale))
        if targets.candidates is not None:
            labels, candidates = tokens.labels[:, None], self.compact(targets.candidates, tokens)
            ids = torch.cat([labels, candidates], 1).masked_fill_(labels < 0, -1)
            tokens = tokens._replace(picked_ids=ids)
        self.tokens = tokens

    def of_teacher(self) -> "Batch":
        """Return the same tokens under the teacher's dtype, scale, cap and temperature."""
        config = self.config._replace(
            dtype=self.config.teacher_dtype,
            logit_scale=self.config.teacher_logit_scale,
            softcap=self.config.teacher_softcap,
            temperature=self.config.teacher_temperature,
        )
        return Batch(self.targets, config, self.backend, self.tokens._replace(logit_scale=None))

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return uninitialised memory on the call's device, in acc_dtype by default."""
        return self.targets.target.new_empty(shape, dtype=dtype or self.acc_dtype)

    def compact(self, values: Tensor, tokens: Tokens) -> Tensor:
        """Return the rows of `tokens`, [n, ...], from `values`, [*target.shape, ...]."""
        trailing = values.shape[self.targets.target.dim() :]
        return values.reshape(self.num_tokens, *trailing)[tokens.positions]

    def uncompact(self, rows: Tensor) -> Tensor:
        """Put all compacted `rows`, [N, ...], back in their places, [*target.shape, ...]."""
        values = rows.new_empty(self.targets.target.shape + rows.shape[1:])
        values.view(rows.shape).index_copy_(0, self.tokens.positions, rows)
        return values

    def flat_grad_output(self, tokens: Tokens, grads: Iterable[Tensor | None]) -> Tensor | None:
        """Return what the ranks compare: a scalar's gradient, or else all results', [n, values].

        An ignored token's gradient may be anything, so it counts as 0.
        """
        given = [each for each in grads if each is not None]
        if not given or (len(given) == 1 and not given[0].dim()):
            return given[0] if given else None
        by_token = [self.compact(each, tokens).unsqueeze(-1).flatten(1) for each in given]
        return torch.cat(by_token, 1).masked_fill_(tokens.labels[:, None] < 0, 0)

    def defer_stamp(self, grads: Iterable[Tensor | None]) -> None:
        """Have a later call check that all ranks got these `grads`, where backward sums no dX."""
        tokens, host_sync = self.tokens, self.config.host_sync
        if self.group is None or not rank_check.may_wait(tokens.labels.device, host_sync):
            return
        if (flat := self.flat_grad_output(tokens, grads)) is not None and flat.numel():
            stamp = self.empty(1, STAMP_SIZE)
            self.backend.write_stamp(tokens.num_valid[0], flat, stamp)  # Any call number will do.
            rank_check.defer_stamp(stamp[0], self.group)


def _has_small_cap(targets: Targets, config: LossConfig) -> bool:
    """Say whether a faster approximation of tanh will do, whose error does not shrink near 0.

    It will for 16-bit operands, unless the call compares logits, or returns their mean.
    """
    if config.top_k or config.is_top1 or config.mean_logit or targets.teacher_weight is not None:
        return False
    is_small = (config.softcap or 0) <= _SMALL_CAP * config.temperature
    return is_small and targets.temperatures is None and config.dtype.itemsize == 2


def begin_batch(
    targets: Targets,
    config: LossConfig,
    shapes: Shapes,
    scratch: int = 0,
    operands: Operands | None = None,
    chunk_size: int = 0,
) -> tuple[Batch, Header]:
    """Compact the tokens, and send the call's header. The caller must wait for that header."""
    target = targets.target.contiguous()
    device, group = target.device, collectives.resolve(config.group)
    if group is not None and operands is not None and not config.module_weight:
        try:
            tags.note_own_rows(operands, config, group)
        except ValueError as error:
            rank_check.raise_on_all_ranks(error, group, config.host_sync, target)
    backend = running_backend(config.backend, device, group, config.requires_triton, scratch)
    signature = None if group is None else signature_of(config.for_caches(), shapes)
    header = Header(
        signature,
        group,
        device,
        config.host_sync,
        ids_name="target",
        num_ids=target.numel(),
        vocab_size=config.vocab_size,
    )
    flat = target if target.dim() == 1 else target.view(-1)
    tokens = backend.compact_tokens(flat, config.ignore_index, header.fields)
    if config.hidden_mode == "sequence":
        tokens = Windows.of(tokens.size, len(config.bounds) - 1, chunk_size).reorder(tokens)
    batch = Batch(targets, config, backend, tokens)
    if shapes.given != ("target",):
        _add_options(header, batch)
    if group is None:
        header.send()
        return batch, header

    if operands is not None:
        is_replicated = tokens.size and config.hidden_mode != "sequence"
        hidden = IndexedRows.of(operands.hidden, tokens.positions) if is_replicated else None
        weight = cut(operands.weight, slice(0, batch.local_vocab)) if config.module_weight else None
        header.add_sketch(backend.write_sketch, hidden, weight)
        if is_replicated and targets.teacher_hidden is not None:
            hidden = IndexedRows.of(targets.teacher_hidden, tokens.positions)
            header.add_sketch(backend.write_sketch, hidden, name="teacher.hidden")
    if votes := selection.needs_vote(config.backend, group):
        header.add_vote(WORST_FIRST.index(backend.name))
    header.send()
    if votes and header.waits:
        # In a group's first call the wait comes early, since the ranks must agree on a backend.
        header.wait()
        selection.record_vote(config.backend, group, [WORST_FIRST[vote] for vote in header.votes])
        backend = running_backend(config.backend, device, group, config.requires_triton, scratch)
        batch = Batch(targets, config, backend, tokens)
    return batch, header


def _add_options(header: Header, batch: Batch) -> None:
    """Add the other tensors that all ranks must pass alike. An ignored token's do not count."""
    targets, tokens = batch.targets, batch.tokens

    def of_valid(values: Tensor) -> Tensor:
        return torch.where(tokens.labels >= 0, batch.compact(values.to(batch.acc_dtype), tokens), 1)

    if targets.temperatures is not None:
        header.add_checksum("temperature", of_valid(targets.temperatures), options.FACTORS)
    if targets.token_weight is not None:
        header.add_checksum("token_weight", of_valid(targets.token_weight))
    if batch.class_weight is not None:
        header.add_checksum("class_weight", batch.class_weight, options.COUNTS)
    if targets.normalizer is not None:
        header.add_checksum("normalizer", targets.normalizer.to(batch.acc_dtype), options.COUNTS)
    if tokens.picked_ids is not None:
        ids = tokens.picked_ids[:, 1:].masked_fill(tokens.labels[:, None] < 0, 0)
        header.add_checksum("candidates", ids, (-1, batch.config.vocab_size - 1))


class _SavedTokens(Protocol):
    @property
    def positions(self) -> Tensor: ...
    @property
    def labels(self) -> Tensor: ...
    @property
    def num_valid(self) -> Tensor: ...


def resume_batch(
    targets: Targets, config: LossConfig, saved: _SavedTokens, scratch: int = 0
) -> Batch:
    """Return the batch again in backward, from the tokens that forward saved."""
    group, labels = collectives.resolve(config.group), saved.labels
    backend = running_backend(config.backend, labels.device, group, config.requires_triton, scratch)
    tokens = Tokens(saved.positions, labels, saved.num_valid, size=labels.shape[0])
    return Batch(targets, config, backend, tokens)


def fake_batch(targets: Targets, config: LossConfig) -> Batch:
    """Return a batch of unfilled tokens for an operator's fake. It can launch no kernel."""
    empty, n = targets.target.new_empty, targets.target.numel()
    tokens = Tokens(empty(n), labels=empty(n), num_valid=empty(rank_check.NUM_FIELDS), size=n)
    return Batch(targets, config, load_backend("torch"), tokens)
