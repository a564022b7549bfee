"""Keep a compiled forward from reading the one NaN that `TracedLogits` store for their values.

`vmap`, `torch.tensor` and TorchScript skip `__torch_function__`, so the logits cannot notice them.
Within a graph, such a read shows among the graph's nodes. After a graph break, it reaches the
dispatcher, which raises.
"""

from operator import setitem
from typing import Any

import torch
from torch import Tensor

UNREADABLE = (
    "vp_xent cannot provide the logits of a compiled forward to vmap, torch.tensor or TorchScript. "
    "Pass them logits.clone(), or call unpatch(model)"
)


def check_graph(context: Any) -> None:
    """Have Dynamo raise if its graph returns or writes what it has read from the local `logits`."""
    logits = context.get_local("logits").as_proxy().node

    def check(_: object) -> None:
        pending = [x for x in logits.users if isinstance(x.meta.get("example_value"), Tensor)]
        seen = set(pending)
        while pending:  # A forward that has restarted on the stock path leaves dead nodes behind.
            value = (node := pending.pop()).meta.get("example_value")
            if node.op == "output" or node.target is setitem or getattr(value, "_version", 0):
                raise RuntimeError(UNREADABLE)
            pending += node.users.keys() - seen
            seen.update(node.users)

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    tracer.output.add_graph_finalizer(check)


class _Unreadable(Tensor):
    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError(UNREADABLE)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def seal(logits: Tensor) -> None:
    """Make any operator that reaches the dispatcher with these `logits` raise.

    The handler is an attribute of the instance, since Dynamo cannot trace a class that has one.
    """
    kind, attributes = type(logits), dict(vars(logits))
    with torch._C.DisableTorchFunctionSubclass():
        sealed = Tensor._make_subclass(_Unreadable, logits.detach(), logits.requires_grad)
        torch.utils.swap_tensors(logits, sealed)
    logits.__class__ = kind
    vars(logits).update(attributes, __torch_dispatch__=_Unreadable.__torch_dispatch__)
