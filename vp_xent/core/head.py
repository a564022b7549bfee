"""One rank's part of an lm_head, as a value: its operands, and how the plan cuts its classes."""

import math
from functools import cached_property

import torch
from torch import Tensor

from vp_xent.config import FP16_SHIFT, ROW_ALIGNMENT, Operands, round_up, spans
from vp_xent.core.batch import Batch
from vp_xent.core.sequence import GatheredHidden, Windows
from vp_xent.kernels.api import IndexedRows, RowGather, Tokens, VocabBlock, cut
from vp_xent.planner import Plan


class Head:
    """Holds the operands and the plan of one fused call."""

    def __init__(self, batch: Batch, operands: Operands, plan: Plan) -> None:
        self.batch, self.plan, self.dtype = batch, plan, batch.config.dtype
        self.hidden, self.weight = operands.hidden, operands.weight
        self.hidden_size = self.weight.shape[1]
        self.local_tokens = math.prod(self.hidden.shape[:-1])
        self.is_sequence = batch.config.hidden_mode == "sequence"
        first = batch.config.rank * self.local_tokens if self.is_sequence else 0
        self.local_positions = slice(first, first + self.local_tokens)  # of the tokens in `hidden`
        self.bias = operands.bias
        if self.bias is not None:  # Autocast rounds the bias too.
            self.bias = self.bias.to(self.dtype).to(batch.acc_dtype).contiguous()

        # Forward saves `exp_logits` for the first classes, and backward recomputes the others.
        self.saved_cols = slice(0, min(plan.saved_cols, batch.local_vocab))
        self.recomputes = self.saved_cols.stop < batch.local_vocab
        self.is_one_chunk = not plan.grad_in_forward and plan.chunk_size >= batch.num_tokens
        self.fp16_shift = FP16_SHIFT * (self.dtype == torch.float16)
        self.uses_max_estimate = not (self.fp16_shift or batch.epilogue.stores_shifted)

    def forward_blocks(self) -> list[slice]:
        """Return the classes of each forward GEMM. A top k cuts them finer, to store logits."""
        blocks = [self.saved_cols] if self.saved_cols.stop else []
        width = max(self.plan.forward_cols, self.plan.block_cols)
        blocks += spans(self.saved_cols.stop, self.batch.local_vocab, width)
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
        bias, shares_sms = cut(self.bias, cols), self.is_sequence and not self.windows.is_whole
        return VocabBlock(weight, start, batch.epilogue, bias, class_weight, shares_sms)

    def row_gather(self, tokens: Tokens, row_scale: Tensor | None = None) -> RowGather:
        """Describe the copy of these tokens' hidden states into a new operand, [n, H]."""
        if self.is_sequence:
            matrix, rows = self.gathered.rows_of(tokens)
        else:
            matrix, rows = self._hidden_rows.matrix, cut(self._hidden_rows.rows, tokens.rows)
        out = self.new_matrix(tokens.size, self.hidden_size)
        return RowGather(matrix, rows, tokens.labels, out, row_scale)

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
        return Head(self.batch.of_teacher(), operands, self.plan)

    @cached_property
    def windows(self) -> Windows:
        """In sequence mode, say which of each rank's tokens each chunk takes."""
        return Windows.of(self.batch.num_tokens, self.batch.num_ranks, self.plan.chunk_size)

    @cached_property
    def gathered(self) -> GatheredHidden:
        """In sequence mode, return the holder of all ranks' hidden states."""
        assert self.batch.group is not None
        return GatheredHidden(self.hidden, self.dtype, self.windows, self.batch.group)

    @cached_property
    def _hidden_rows(self) -> IndexedRows:
        return IndexedRows.of(self.hidden, self.batch.tokens.positions)

    @cached_property
    def _cast_weight(self) -> Tensor:
        """Cast the weight once, where each chunk multiplies with all of it."""
        return self.weight[: self.batch.local_vocab].to(self.dtype)
