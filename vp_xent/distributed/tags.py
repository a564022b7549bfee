"""Recognise a sharded parameter, and what was made from it, where no `shard` is passed.

A module's parameter must stay an exact `nn.Parameter`, or optimizers would leave their `foreach`
path. So its `VocabShard` is an attribute, the tag, on the parameter and on its storage.
"""

import gc
import re
from collections import OrderedDict
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup

from vp_xent.config import LossConfig, Operands
from vp_xent.distributed import replication
from vp_xent.distributed.dtensor import is_dtensor
from vp_xent.distributed.shard import VocabShard

_MAX_DEPTH = 6  # operations between a parameter and a weight; `F.normalize(w).to(dtype)` has two
_COPY_OR_VIEW = re.compile(
    r"(ToCopy|Clone|\w*View|\w*Alias|AsStrided|Slice|Select|Split\w*|Unbind|(Uns|S)queeze"
    r"|T|Transpose|Permute)Backward\d"
)
any_tagged = False  # A program without sharded modules skips the search.
_live_tags: "WeakSet[_Tag]" = WeakSet()


class _Tag:
    def __init__(self, shard: VocabShard, shape: tuple[int, ...] = ()) -> None:
        self.shard, self.shape = shard, shape

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A process group means nothing in a file, and `weights_only` loading admits this class.
        return OrderedDict, ()


def tag(parameter: Any, shard: VocabShard) -> None:
    """Record that `parameter` holds `shard`'s rows."""
    global any_tagged
    any_tagged = True
    parameter._vp_xent_tag = own = _Tag(shard, tuple(parameter.shape))
    if type(parameter) is torch.nn.Parameter:
        _live_tags.add(own)
        storage: Any = parameter.untyped_storage()
        if storage.nbytes() == parameter.nbytes:  # Otherwise other parameters share the storage.
            storage._vp_xent_tag = own


def note_own_rows(operands: Operands, config: LossConfig, group: ProcessGroup) -> None:
    """Note a sharded call's weight and bias, if the caller has sharded those parameters by hand.

    Clipping then sums their parts. This runs inside the operator, so it sees compiled calls too.
    """
    weight = _source_of(operands.weight) if config.weight_requires_grad else operands.weight
    bias = _source_of(operands.bias) if config.bias_requires_grad else operands.bias
    for each in weight, bias:
        if type(each) is not torch.nn.Parameter or shard_of(each) is not None:
            continue
        replication.require_no_ddp_over(group, each)
        if (noted := noted_shard(each)) is None or noted.group is not group:
            replication.add_hand_sharded(each, group)
            shard = VocabShard._from_bounds(config.bounds, config.vocab_size, group)
            vars(each)["_vp_xent_rows"] = _Tag(shard)


def _source_of(tensor: Any) -> Any:
    """Return the leaf of which `tensor` is a cast or a view of the same shape, or else `tensor`."""
    if (node := tensor.grad_fn) is None or not _COPY_OR_VIEW.match(node.name()):
        return tensor
    leaf = getattr(node.next_functions[0][0], "variable", tensor)
    return leaf if leaf.shape == tensor.shape else tensor


def noted_shard(parameter: object) -> VocabShard | None:
    found = getattr(parameter, "_vp_xent_rows", None)
    return found.shard if isinstance(found, _Tag) else None


def shard_of(value: object) -> VocabShard | None:
    """Return the shard that a parameter or a storage is tagged with, if any."""
    found = getattr(value, "_vp_xent_tag", None)
    return found.shard if isinstance(found, _Tag) else None


def infer_shard(weight: object) -> VocabShard | None:
    """Return the shard of a weight that is a sharded parameter, or was made from one."""
    if not isinstance(weight, Tensor):
        return None
    if (shard := shard_of(weight)) is not None or is_dynamo_compiling():
        return shard
    if (shard := source_shard(weight)) is not None:
        return shard
    # Nothing leads back from a deepcopy, or from a copy under `no_grad`. Only its shape tells.
    if _is_shaped_like_a_shard(weight):
        raise ValueError(
            f"weight is {list(weight.shape)}, like this rank's rows of a sharded module. If it is "
            "a copy, pass that module's shard. If it is whole, pass VocabShard.split(V, None)"
        )
    return None


def _is_shaped_like_a_shard(weight: Tensor) -> bool:
    def has_match() -> bool:
        parts = (x for x in _live_tags if x.shard._bounds[2:] and x.shape[0] != x.shard.vocab_size)
        return any(part.shape == weight.shape for part in parts)

    if is_dtensor(weight) or not has_match():
        return False
    gc.collect()  # The module may be gone, but for a reference cycle.
    return has_match()


def needs_eager(weight: object) -> bool:
    """Return whether Dynamo is tracing a weight whose shard `infer_shard` finds only eagerly."""
    if not (is_dynamo_compiling() and isinstance(weight, Tensor)):
        return False
    from vp_xent.distributed import tracing  # imports Dynamo, which is slow

    return tracing.ask(_has_sharded_input, weight)


def is_computed(weight: Tensor) -> bool:
    """Return whether the gradient of `weight` is not just that of a leaf, or of part of one."""
    if not is_dynamo_compiling():
        return _is_computed(weight, [])
    from vp_xent.distributed import tracing

    return tracing.ask(_is_computed, weight)


def source_shard(weight: Tensor) -> VocabShard | None:
    """Look at the storage, which `detach()` and `.data` share, and then up the autograd graph."""
    if weight.dim() != 2 or weight.layout != torch.strided:
        return None
    plain = type(weight) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(weight)
    if plain and (shard := shard_of(weight.untyped_storage())) is not None:
        return shard
    # A view from `no_grad` raises for its `grad_fn` once its base has been written to.
    source = weight if weight._base is None or torch.is_grad_enabled() else weight._base
    if source.grad_fn is None:
        return None
    nodes: set[Any] = {source.grad_fn}
    for _ in range(_MAX_DEPTH + 1):
        nodes = {node for node in nodes if node and not _may_communicate(node)}
        for leaf in [node.variable for node in nodes if hasattr(node, "variable")]:
            if (shard := shard_of(leaf)) is not None and leaf.shape == weight.shape:
                return shard
        nodes = {parent for node in nodes for parent, _ in node.next_functions}
    return None


def _may_communicate(node: Any) -> bool:
    """A custom function may be a collective, whose result is no shard."""
    return isinstance(node, BackwardCFunction) and "CompiledFunction" not in type(node).__name__


def _has_sharded_input(weight: Tensor, inputs: list[Tensor]) -> bool:
    found = any((shard_of(x) or source_shard(x)) and x.shape == weight.shape for x in inputs)
    if found and not weight.requires_grad and weight is not inputs[0]:
        # After a graph break, no autograd path would lead back to the parameter.
        raise ValueError("weight is made from a sharded parameter: pass its module's shard")
    return found or _is_shaped_like_a_shard(weight)


def _is_computed(weight: Tensor, _: list[Tensor]) -> bool:
    node: Any = weight.grad_fn
    while node is not None and not hasattr(node, "variable"):
        # A custom function passes if it only returns its input, as Megatron's `main_grad` needs.
        is_alias = weight._base is not None and weight._base.is_leaf
        if not (
            is_alias if isinstance(node, BackwardCFunction) else _COPY_OR_VIEW.match(node.name())
        ):
            return True
        node = node.next_functions[0][0]
    return False
