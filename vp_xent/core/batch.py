"""What a call knows of its tokens and classes, whether its logits exist or come from a product."""

import itertools
from functools import cached_property

import torch
from torch import Tensor

from vp_xent import kernels
from vp_xent.config import LossConfig, Targets
from vp_xent.distributed import collectives, rank_check
from vp_xent.kernels.api import Backend, Form, Tokens, acc_dtype_of
from vp_xent.kernels.selection import running_backend


class Scoring:
    """Making one reads shapes only."""

    scratch: int  # bytes, for temporaries
    # These concern a stored E, which only a `Step` has.
    lift = 0
    probes = False

    def __init__(self, targets: Targets, call: LossConfig) -> None:
        self.targets, self.call = targets, call
        self.tokens, self.wide = targets.target.numel(), acc_dtype_of(call.dtype)
        self.group = collectives.resolve(call.group)

        real = [min(bound, call.vocab_size) for bound in call.bounds]
        self.widths = [stop - start for start, stop in itertools.pairwise(real)]
        self.start, self.width = real[call.rank], self.widths[call.rank]  # padding is never read
        self.form = Form(
            softcap_scale=None if call.softcap is None else call.logit_scale / call.softcap,
            moment="entropy" if call.entropy else "weighted" if call.label_smoothing else "",
            top_k=call.top_k,
        )

    @cached_property
    def backend(self) -> str:
        """The backend that runs. Only a real step may ask, since finding out launches kernels."""
        call, device = self.call, self.targets.target.device
        return running_backend(call.backend, device, self.group, call.requires_triton)

    @cached_property
    def kernels(self) -> Backend:
        return kernels.load(self.backend, self.scratch)

    def add_options(self, tokens: Tokens) -> Tokens:
        """Add what the options give each slot."""
        call, targets = self.call, self.targets
        size = (call.softcap or call.logit_scale) / call.temperature
        if targets.temperatures is not None:
            temperatures = self.by_slot(targets.temperatures.to(self.wide), tokens)
            tokens = tokens._replace(gain=size / temperatures)
        elif call.softcap or size != 1:
            tokens = tokens._replace(gain=self.empty(tokens.size).fill_(size))
        if targets.candidates is not None:
            labels, candidates = tokens.labels[:, None], self.by_slot(targets.candidates, tokens)
            named = torch.cat([labels, candidates], 1).masked_fill_(labels < 0, -1)
            tokens = tokens._replace(named=named)
        return tokens

    def pretend(self) -> Tokens:
        """For an operator's fake: launch nothing from now on, and give unfilled tokens."""
        self.kernels = kernels.load("torch", self.scratch)
        sizes = self.tokens, self.tokens, rank_check.FIELDS
        slots = (self.empty(n, dtype=torch.int64) for n in sizes)
        return self.add_options(Tokens(next(slots), next(slots), next(slots)))

    def by_slot(self, values: Tensor, tokens: Tokens) -> Tensor:
        """From a tensor shaped like `target`, or with one more dimension, the slots' entries."""
        trailing = values.shape[self.targets.target.dim() :]
        return values.reshape(self.tokens, *trailing)[tokens.positions]

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Uninitialised memory, wide unless `dtype` says otherwise."""
        return self.targets.target.new_empty(shape, dtype=dtype or self.wide)

    @cached_property
    def class_weight(self) -> Tensor | None:
        """Of the whole vocabulary; wide and contiguous."""
        given = self.targets.class_weight
        return None if given is None else given.to(self.wide).contiguous()
