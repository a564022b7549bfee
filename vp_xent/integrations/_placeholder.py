"""Guard the logits of a compiled forward, which have no values but only a placeholder of NaN.

`vmap`, `torch.tensor` and TorchScript skip `__torch_function__`, and would read that placeholder.
Within a graph, such a read shows among the graph's nodes. After a graph break, it reaches the
dispatcher, which raises. The graph also shows a write to the head, for which eager code has the
`Fingerprint`. Dynamo calls each function that takes a `context` while it traces.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

UNREADABLE = (
    "vp_xent cannot provide the logits of a compiled forward to vmap, torch.tensor or TorchScript. "
    "Pass them logits.clone(), or call unpatch(model)"
)
RESTART_REASON = "its logits go into vmap, torch.tensor or TorchScript"
_OVERWRITTEN = (
    "vp_xent cannot defer a head whose weight or bias the compiled forward then changes in place. "
    "Change it outside the forward, or call unpatch(model)"
)
_IN_PLACE = "setitem", "iadd", "isub", "imul", "itruediv"


def check_reads(context: Any) -> None:
    """Have Dynamo raise if its graph returns or writes what it has read from the local `logits`."""
    logits = context.get_local("logits").as_proxy().node

    def check(_: object) -> None:
        pending = [x for x in logits.users if isinstance(x.meta.get("example_value"), Tensor)]
        seen = set(pending)
        while pending:  # A forward that has restarted on the stock path leaves dead nodes behind.
            if (node := pending.pop()).op == "output" or _written_by(node):
                raise RuntimeError(UNREADABLE)
            pending += node.users.keys() - seen
            seen.update(node.users)

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    tracer.output.add_graph_finalizer(check)


def mark_deferred(context: Any) -> None:
    """Note in the graph that the local `operand` must not change until `check_writes`."""
    operand = context.get_local("operand")
    last = next(iter(reversed(context.graph().nodes)))
    last.meta.setdefault("vp_xent_deferred", []).append(_storage(operand.as_proxy().node))


def check_writes(context: Any) -> None:
    """Raise if the graph so far writes to an operand after `mark_deferred` has named it."""
    deferred: set[object] = set()
    for node in context.graph().nodes:
        if deferred.intersection(map(_storage, _written_by(node))):
            raise RuntimeError(_OVERWRITTEN)
        deferred.update(node.meta.pop("vp_xent_deferred", ()))


def _written_by(node: Any) -> list[Any]:
    """Return the nodes that `node` writes to, going by the name of its operation."""
    name = getattr(node.target, "__name__", node.target).partition(".")[0]
    is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    written = tree_leaves([node.args[:1] if is_in_place else (), node.kwargs.get("out")])
    return [each for each in written if isinstance(each, torch.fx.Node)]


def _storage(node: Any) -> object:
    value = node.meta.get("example_value")
    return value.untyped_storage()._cdata if isinstance(value, Tensor) else node


class _Unreadable(Tensor):
    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in tree_leaves((args, kwargs)):  # TorchScript would lose the error's text.
            if "__torch_dispatch__" in getattr(each, "__dict__", ()) and each.state.call.running:
                each.state.call.patch.restart_reason = RESTART_REASON
        raise RuntimeError(UNREADABLE)


def make_unreadable(logits: Tensor) -> None:
    """Make any operator that reaches the dispatcher with these `logits` raise.

    The handler is an attribute of the instance, since Dynamo cannot trace a class that has one.
    """
    kind, attributes = type(logits), dict(vars(logits))
    with torch._C.DisableTorchFunctionSubclass():
        unreadable = Tensor._make_subclass(_Unreadable, logits.detach(), logits.requires_grad)
        torch.utils.swap_tensors(logits, unreadable)
    logits.__class__ = kind
    vars(logits).update(attributes, __torch_dispatch__=_Unreadable.__torch_dispatch__)
