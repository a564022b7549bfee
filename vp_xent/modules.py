"""Define an embedding and a head whose weights are sharded over the vocabulary and can be tied."""

import copy
import re
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from vp_xent import options, validation
from vp_xent.config import MAX_HIDDEN_SIZE, DistillationLoss, Teacher, TokenStats, spans
from vp_xent.distributed import dtensor, rank_check, state_dict, tags
from vp_xent.distributed.shard import VocabShard
from vp_xent.functional import (
    linear_cross_entropy,
    linear_distillation_loss,
    linear_token_loss,
    linear_token_stats,
)
from vp_xent.ops import mappings
from vp_xent.ops.mappings import ModuleConfig, check_module_call
from vp_xent.validation import requires_grad

_ROWS_PER_SEED = 1024
_SHARDED = re.compile(r"weight|bias|parametrizations\.(weight|bias)\.original\d*")
_OPTIONS_OF = {
    "loss": frozenset(linear_cross_entropy.__kwdefaults__ or ()),
    "token_stats": frozenset(linear_token_stats.__kwdefaults__ or ()),
    "token_loss": frozenset(linear_token_loss.__kwdefaults__ or ()),
    "distillation_loss": frozenset(linear_distillation_loss.__kwdefaults__ or ()),
}


class _ShardedRows(nn.Module):
    """Holds this rank's rows of a `[vocab_size, hidden_size]` weight, as a DTensor on a mesh."""

    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        group: ProcessGroup | DeviceMesh | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        has_bias: bool = False,
    ) -> None:
        super().__init__()
        mesh = group if isinstance(group, DeviceMesh) else None
        self.shard, self._on_mesh = VocabShard.split(vocab_size, group), mesh is not None
        self.vocab_size = self.shard.vocab_size
        self.hidden_size = options.integer("hidden_size", hidden_size, 1, MAX_HIDDEN_SIZE)

        def parameter(*row: int) -> nn.Parameter:
            rows = torch.empty(self.shard.stop - self.shard.start, *row, device=device, dtype=dtype)
            validation.require_tensor("dtype", rows, validation.FLOATS)
            return nn.Parameter(rows if mesh is None else dtensor.from_rows(rows, mesh, vocab_size))

        self.weight = parameter(self.hidden_size)
        if has_bias:
            self.register_parameter("bias", parameter())
        self.register_state_dict_post_hook(_save_as_shard)
        self.register_load_state_dict_pre_hook(_load_own_rows)
        self.register_load_state_dict_post_hook(_tag_parameters)
        _tag_parameters(self)
        if self.shard.group is not None and mesh is None:
            state_dict.extend_optimizers()

    # Each of these three can give the module a new parameter or new storage, which has no tag.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        is_sharded = name in ("weight", "bias") and self.shard.group is not None
        if is_sharded and isinstance(value, nn.Parameter):
            tags.tag(value, self.shard)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        _tag_parameters(self)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        replica = memo[id(self)] = object.__new__(type(self))
        replica.__dict__.update(copy.deepcopy(nn.Module.__getstate__(self), memo))
        _tag_parameters(replica)
        return replica

    def extra_repr(self) -> str:
        rows = f"{self.shard.start}:{self.shard.stop}"
        return f"vocab_size={self.vocab_size}, hidden_size={self.hidden_size}, rows={rows}"

    @torch.no_grad()
    def _init(self, parameter: Tensor, fill: Callable[[Tensor, torch.Generator], object]) -> None:
        """Initialise a shard so that the whole parameter is the same on any number of ranks.

        Each block of rows has a seed of its own, and the global generator gives just one number.
        """
        seed = int(torch.randint(2**62, (), device="cpu"))
        if parameter.is_meta:
            return
        start, parameter = dtensor.first_row(parameter, self.shard), dtensor.local(parameter)
        stop = start + len(parameter)
        generator = torch.Generator(parameter.device)
        block = parameter.new_empty(_ROWS_PER_SEED, *parameter.shape[1:], dtype=torch.float32)
        for rows in spans(start - start % _ROWS_PER_SEED, stop, _ROWS_PER_SEED):
            fill(block, generator.manual_seed(seed + rows.start))
            first = max(rows.start, start)
            own = block[first - rows.start : rows.stop - rows.start]
            parameter[first - start : rows.stop - start] = own

    def _own_weight(self) -> Tensor:
        """Return the weight. A parametrization, such as `weight_norm`, has made new parameters."""
        if "parametrizations" in self._modules and not torch.compiler.is_compiling():
            _tag_parameters(self)
        return self.weight

    def _config(self, function: str, dtype: torch.dtype, host_sync: bool) -> ModuleConfig:
        return ModuleConfig(
            function=function,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            dtype=dtype,
            host_sync=options.flag("host_sync", host_sync),
            rank=self.shard._rank,
            num_ranks=len(self.shard._bounds) - 1,
            group=self.shard._group_name,
            weight_requires_grad=requires_grad(self.weight),
        )


def _tag_parameters(module: _ShardedRows, *_: object) -> None:
    if module.shard.group is not None:
        for name, parameter in module.named_parameters():
            if _SHARDED.fullmatch(name) and parameter.dim():
                tags.tag(parameter, module.shard)


def _save_as_shard(module: _ShardedRows, tensors: dict[str, Any], prefix: str, *_: object) -> None:
    _tag_parameters(module)
    if not module._on_mesh:
        for key in _sharded_keys(tensors, prefix):
            tensors[key] = state_dict.as_shard(key, tensors[key], module.shard)


def _load_own_rows(module: _ShardedRows, tensors: dict[str, Any], prefix: str, *_: object) -> None:
    parameters = dict(module.named_parameters())
    for key in _sharded_keys(tensors, prefix):
        parameter = parameters.get(key.removeprefix(prefix))
        if module._on_mesh and parameter is not None:
            tensors[key] = state_dict.placed_like(key, tensors[key], parameter, module.shard)
        elif not dtensor.is_dtensor(parameter):  # Otherwise FSDP shards and loads it.
            tensors[key] = state_dict.own_rows(key, tensors[key], module.shard)


def _sharded_keys(tensors: dict[str, Any], prefix: str) -> list[str]:
    keys = [
        key for key in tensors if key.startswith(prefix) and _SHARDED.fullmatch(key, len(prefix))
    ]
    return [
        key
        for key in keys
        if isinstance(tensors[key], Tensor) and (tensors[key].dim() or "original" not in key)
    ]


class VocabParallelEmbedding(_ShardedRows):
    """Acts as `nn.Embedding`, with its rows sharded over `group` by `VocabShard.split`.

    The same seed gives the same weight on any number of ranks. It is a plain local tensor, or a
    DTensor if `group` is a 1-D `DeviceMesh`.
    """

    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        *,
        group: ProcessGroup | DeviceMesh | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(vocab_size, hidden_size, group, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw from the standard normal distribution, as `nn.Embedding` does."""
        self._init(self.weight, lambda block, generator: block.normal_(generator=generator))

    def forward(self, ids: Tensor, *, host_sync: bool = True) -> Tensor:
        """Map global `ids`, `[...]`, to embeddings, `[..., H]`. Both are the same on every rank.

        The call waits for the device once to check the ids, all-gathers a header, and all-reduces.
        Without `host_sync` it does not wait, and ids that are bad or differ by rank give NaN.
        """
        weight, shard = self._own_weight(), self.shard
        try:
            weight = dtensor.own_rows("weight", weight, shard)
            validation.check_weight(weight, shard)
            validation.require_tensor("ids", ids, validation.INTEGERS)
            validation.require_same_device("ids", ids, "weight", weight)
            config = self._config("VocabParallelEmbedding", weight.dtype, host_sync)
        except (TypeError, ValueError) as error:
            rank_check.raise_on_all_ranks(error, shard.group, host_sync, weight, ids)
        ids = ids.long()
        if host_sync or shard.group is not None:
            zero = check_module_call(ids, weight.detach(), config).zero
        else:
            zero = weight.new_zeros(())

        is_local = (ids >= shard.start) & (ids < shard.stop) & (zero == 0)
        table = weight if len(weight) else F.pad(weight, (0, 0, 0, 1))
        embedded = F.embedding(torch.where(is_local, ids - shard.start, 0), table)
        elsewhere = torch.where((ids >= 0) & (ids < self.vocab_size), zero, torch.nan)
        partial = torch.where(is_local[..., None], embedded, elsewhere[..., None])
        return partial if shard.group is None else mappings.reduce_from_group(partial, config)


class VocabParallelHead(_ShardedRows):
    """Acts as a language model's `lm_head`, sharded over `group` by `VocabShard.split`.

    The same seed gives the same weight on any number of ranks. It is a plain local tensor, or a
    DTensor if `group` is a 1-D `DeviceMesh`. To tie it, assign `head.weight = embedding.weight`.
    """

    def __init__(
        self,
        hidden_size: int,
        vocab_size: int,
        *,
        bias: bool = False,
        group: ProcessGroup | DeviceMesh | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(vocab_size, hidden_size, group, device, dtype, options.flag("bias", bias))
        self.bias: nn.Parameter | None
        if not bias:
            self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw uniformly within 1 / sqrt(H) of zero, as `nn.Linear` does."""
        bound = self.hidden_size**-0.5
        for each in self.weight, self.bias:
            if each is not None:
                self._init(each, lambda block, rng: block.uniform_(-bound, bound, generator=rng))

    def forward(self, hidden: Tensor, target: Tensor | None = None, **options: Any) -> Tensor:
        """Return `linear_cross_entropy` for `hidden`, `[..., H]`, or without `target` the logits.

        The logits, `[..., V]` on every rank, are for sampling. They are those of `F.linear`, with
        `logit_scale`, `softcap` and a `temperature` that is a number applied in their dtype.
        """
        if "_compute" in options:  # The call comes from one of the next three methods.
            result: Tensor = options["_compute"](hidden, target)
            return result
        if target is None:
            return self._logits(hidden, **options)
        options = self._with_own(options, "loss")
        return linear_cross_entropy(hidden, self._own_weight(), target, **options)

    # These three methods call the module, since FSDP2 gathers the weight only inside its hooks.
    # Their other arguments travel in a closure, where those hooks cannot round them to 16 bits.

    def token_stats(self, hidden: Tensor, target: Tensor, **options: Any) -> TokenStats:
        """Return `linear_token_stats` for `hidden`, `[..., H]`."""

        def compute(hidden: Tensor, target: Tensor) -> TokenStats:
            given = self._with_own(options, "token_stats")
            return linear_token_stats(hidden, self._own_weight(), target, **given)

        stats: TokenStats = self(hidden, target, _compute=compute)
        return stats

    def token_loss(
        self,
        hidden: Tensor,
        target: Tensor,
        function: Callable[..., Tensor],
        *tensors: Tensor,
        **options: Any,
    ) -> tuple[Tensor, TokenStats]:
        """Return `linear_token_loss` for `hidden`, `[..., H]`."""

        def compute(hidden: Tensor, target: Tensor) -> tuple[Tensor, TokenStats]:
            given = self._with_own(options, "token_loss")
            return linear_token_loss(
                hidden, self._own_weight(), target, function, *tensors, **given
            )

        loss, stats = self(hidden, target, _compute=compute)
        return loss, stats

    def distillation_loss(
        self, hidden: Tensor, target: Tensor, teacher: Teacher, **options: Any
    ) -> DistillationLoss:
        """Return `linear_distillation_loss` for `hidden`, `[..., H]`, with this head as student."""

        def compute(hidden: Tensor, target: Tensor) -> DistillationLoss:
            given = self._with_own(options, "distillation_loss")
            return linear_distillation_loss(hidden, self._own_weight(), target, teacher, **given)

        result: DistillationLoss = self(hidden, target, _compute=compute)
        return result

    def _with_own(self, options: dict[str, Any], of: str) -> dict[str, Any]:
        """Add this head's shard and bias to the caller's options, which must not replace them."""
        own: dict[str, Any] = {"shard": self.shard}
        if self.bias is not None:
            own["bias"] = self.bias
        if unknown := [name for name in options if name in own or name not in _OPTIONS_OF[of]]:
            error = TypeError(f"{', '.join(unknown)} is not an option of this head's {of}")
            host_sync = options.get("host_sync")
            rank_check.raise_on_all_ranks(error, self.shard.group, host_sync, self.weight)
        return {**options, **own}

    def _logits(
        self,
        hidden: Tensor,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        temperature: float = 1.0,
        host_sync: bool = True,
        **unused: Any,
    ) -> Tensor:
        weight, group = self._own_weight(), self.shard.group
        try:
            if unused:
                raise TypeError(f"{', '.join(unused)} applies to the loss: pass a target too")
            weight = dtensor.own_rows("weight", weight, self.shard)
            bias = dtensor.own_rows("bias", self.bias, self.shard)
            hidden, _, dim, _ = dtensor.local_hidden(hidden, "replicated", self.shard)
            if dim is not None:
                raise ValueError(f"hidden must be placed Replicate() for logits, got Shard({dim})")
            validation.check_weight(weight, self.shard)
            dtype = validation.check_operands(hidden, weight, bias)
            config = self._config("VocabParallelHead, for logits", dtype, host_sync)._replace(
                hidden_requires_grad=requires_grad(hidden),
                bias_requires_grad=requires_grad(self.bias),
                has_bias=self.bias is not None,
                logit_scale=options.factor("logit_scale", logit_scale),
                softcap=None if softcap is None else options.factor("softcap", softcap),
                temperature=options.factor("temperature", temperature),
            )
        except (TypeError, ValueError) as error:
            rank_check.raise_on_all_ranks(error, group, host_sync, weight, hidden)
        if group is not None:
            checked = check_module_call(hidden.detach(), weight.detach(), config)
            hidden, grad_norms = mappings.copy_to_group(hidden, checked, config)

        logits, scale = F.linear(hidden, weight, bias), (softcap or logit_scale) / temperature
        if softcap is not None:
            logits = torch.tanh(logits * (logit_scale / softcap))
        if scale != 1:
            logits = logits * scale
        return logits if group is None else mappings.gather_from_group(logits, grad_norms, config)
