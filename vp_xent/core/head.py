"""One rank's part of an lm_head, as a value: its operands, and how the plan cuts its classes."""

import math
from functools import cached_property

import torch
from torch import Tensor

from vp_xent.config import FP16_SHIFT, ROW_ALIGNMENT, Operands, round_up, spans
from vp_xent.core.batch import Batch
from vp_xent.kernels.api import IndexedRows, RowGather, Tokens, VocabBlock, cut
from vp_xent.planner import Plan


class Head:
    """Holds the operands and the plan of one fused call. It never changes."""

    def __init__(
        self,
        batch: Batch,
        operands: Operands,
        plan: Plan,
        gathered_hidden: Tensor | None = None,
        gathered_teacher: Tensor | None = None,
    ) -> None:
        """In sequence mode, the last two are all ranks' hidden states, [ranks, ..., H]."""
        self.batch, self.plan, self.dtype = batch, plan, batch.config.dtype
        self.hidden, self.weight = operands.hidden, operands.weight
        self.gathered_hidden, self.gathered_teacher = gathered_hidden, gathered_teacher
        self.hidden_size = self.weight.shape[1]
        self.local_tokens = math.prod(self.hidden.shape[:-1])
        first = (
            batch.config.rank * self.local_tokens if batch.config.hidden_mode == "sequence" else 0
        )
        self.local_positions = slice(first, first + self.local_tokens)  # of the tokens in `hidden`
        self.bias = operands.bias
        if self.bias is not None:  # Autocast rounds the bias too.
            self.bias = self.bias.to(self.dtype).to(batch.acc_dtype).contiguous()

        # Forward saves `exp_logits` for the first classes, and backward recomputes the others.
        self.saved_cols = slice(0, min(plan.saved_cols, batch.local_vocab))
        self.recomputed_blocks = spans(self.saved_cols.stop, batch.local_vocab, plan.block_cols)
        self.is_one_chunk = not plan.grad_in_forward and plan.chunk_size >= batch.num_tokens
        self.fp16_shift = FP16_SHIFT * (self.dtype == torch.float16)
        self.uses_max_estimate = not (self.fp16_shift or batch.epilogue.stores_shifted)

    def forward_blocks(self) -> list[slice]:
        """Return the classes of each forward GEMM. A top k cuts them finer, to store logits."""
        blocks = [self.saved_cols] if self.saved_cols.stop else []
        blocks += self.recomputed_blocks
        if not self.batch.config.top_k:
            return blocks
        width = self.plan.top_k_cols(self.batch.acc_dtype.itemsize)
        return [part for cols in blocks for part in spans(cols.start, cols.stop, width)]

    def block(self, cols: slice, cast: bool = True) -> VocabBlock:
        """Return these of this rank's classes. Their weight is a view, unless autocast applies."""
        batch, weight = self.batch, cut(self.weight, cols)
        if cast and weight.dtype != self.dtype:
            weight = self._cast_weight[cols] if self.plan.grad_in_forward else weight.to(self.dtype)
        start, class_weight = batch.vocab_start + cols.start, None
        if batch.config.label_smoothing:
            class_weight = cut(batch.class_weight, slice(start, batch.vocab_start + cols.stop))
        return VocabBlock(weight, start, batch.epilogue, cut(self.bias, cols), class_weight)

    def gather(self, tokens: Tokens, row_scale: Tensor | None = None) -> RowGather:
        """Describe the copy of these tokens' hidden states into a new operand, [n, H]."""
        hidden, out = self._hidden_rows, self.new_matrix(tokens.size, self.hidden_size)
        return RowGather(
            hidden.matrix, cut(hidden.rows, tokens.rows), tokens.labels, out, row_scale
        )

    def new_matrix(self, rows: int, cols: int, room: Tensor | None = None) -> Tensor:
        """Return an uninitialised GEMM operand with padded rows: in the flat `room`, if it fits."""
        width = round_up(cols, ROW_ALIGNMENT)
        if room is not None and room.nbytes >= rows * width * self.dtype.itemsize:
            padded = room.view(self.dtype)[: rows * width].view(rows, width)
        else:
            padded = self.batch.empty(rows, width, dtype=self.dtype)
        return padded if width == cols else padded[:, :cols]

    @cached_property
    def teacher(self) -> "Head":
        """Return the second head of a distillation, for the same tokens and classes."""
        given = self.batch.targets
        assert given.teacher_hidden is not None and given.teacher_weight is not None
        operands = Operands(given.teacher_hidden, given.teacher_weight, given.teacher_bias)
        return Head(self.batch.of_teacher(), operands, self.plan, self.gathered_teacher)

    @cached_property
    def _hidden_rows(self) -> IndexedRows:
        hidden = self.hidden if self.gathered_hidden is None else self.gathered_hidden
        return IndexedRows.of(hidden, self.batch.tokens.positions)

    @cached_property
    def _cast_weight(self) -> Tensor:
        """Cast the weight once, where each chunk multiplies with all of it."""
        return self.weight[: self.batch.local_vocab].to(self.dtype)
