"""How forward starts: the tokens get their slots, and the ranks compare what they were asked."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vp_xent import options
from vp_xent.core.batch import Scoring
from vp_xent.core.head import Step
from vp_xent.distributed import collectives, rank_check
from vp_xent.distributed.rank_check import Header
from vp_xent.kernels import selection
from vp_xent.kernels.api import Tokens, cut
from vp_xent.kernels.checksums import Checksum
from vp_xent.kernels.selection import WORST_FIRST
from vp_xent.tables import as_matrix


def open_step(step: Step) -> tuple[Tokens, Header]:
    tokens, record = open_call(step, step.operands._asdict(), partial(_sketch, step))
    if step.gathers or not step.tokens or not step.kernels.reads_count:
        record.wait()  # else `chunk.score` waits, later
    if step.gathers:
        step.states = collectives.all_gather(step.hidden.to(step.call.dtype), step.group)
    return tokens, record


def _sketch(step: Step, tokens: Tokens, record: Header) -> None:
    hidden, rows = None, tokens.positions
    if step.tokens and not step.gathers:
        hidden, row_of = as_matrix(step.hidden)
        rows = rows if row_of is None else row_of[rows]
    weight = cut(step.weight, slice(0, step.width)) if step.call.module_weight else None
    record.sketch(step.kernels.write_sketch, hidden, rows, weight)


def open_call(
    step: Scoring,
    sources: dict[str, Tensor | None],
    sketch: Callable[[Tokens, Header], None] | None = None,
) -> tuple[Tokens, Header]:
    """`sources` are the arguments that the logits come from. The caller must wait on the record."""
    call, target = step.call, step.targets.target.contiguous()
    record = Header(
        target,
        {} if step.group is None else _statement(step, sources),
        step.group,
        name="target",
        vocab_size=call.vocab_size,
        host_sync=call.host_sync,
    )
    flat = target if target.dim() == 1 else target.view(-1)
    tokens = step.add_options(step.kernels.sort(flat, call.ignore_index, record.fields))
    if sketch is not None and step.group is not None:
        sketch(tokens, record)
    if votes := selection.needs_vote(call.backend, step.group):
        record.vote(WORST_FIRST.index(step.backend))
    record.send(_marks(step, tokens))
    if votes and record.waits and step.group is not None:
        # In a group's first call the wait comes early, so that all ranks run the same kernels.
        record.wait()
        selection.record_vote(call.backend, step.group, [WORST_FIRST[v] for v in record.votes])
        del step.backend, step.kernels  # to be chosen again
    return tokens, record


def _statement(step: Scoring, sources: dict[str, Tensor | None]) -> rank_check.Signature:
    targets, hidden = step.targets, sources.get("hidden")
    tensors = *sources.items(), *zip(targets._fields, targets, strict=True)
    statement = rank_check.signature_of(step.call)
    for name, each in sources.items():
        if each is not None:
            statement[f"the dtype of {name}"] = each.dtype
    return statement | {
        "target's shape": tuple(targets.target.shape),
        "hidden's shape": None if hidden is None else tuple(hidden.shape),
        "which tensors are given": tuple([name for name, each in tensors if each is not None]),
        "the number of candidates": (
            None if targets.candidates is None else targets.candidates.shape[-1]
        ),
    }


def _marks(step: Scoring, tokens: Tokens) -> list[Checksum]:
    """For the other tensors that all ranks must pass alike. An ignored token's do not count."""
    targets, marks = step.targets, []

    def scored(values: Tensor) -> Tensor:
        return torch.where(tokens.labels >= 0, step.by_slot(values.to(step.wide), tokens), 1)

    if targets.temperatures is not None:
        marks.append(Checksum.of("temperature", scored(targets.temperatures), options.FACTORS))
    if targets.token_weight is not None:
        marks.append(Checksum.of("token_weight", scored(targets.token_weight)))
    if step.class_weight is not None:
        marks.append(Checksum.of("class_weight", step.class_weight, options.COUNTS))
    if targets.normalizer is not None:
        marks.append(Checksum.of("normalizer", targets.normalizer.to(step.wide), options.COUNTS))
    if tokens.named is not None:
        ids = tokens.named[:, 1:].masked_fill(tokens.labels[:, None] < 0, 0)
        marks.append(Checksum.of("candidates", ids, (0, step.call.vocab_size - 1)))
    return marks
