"""Ask where a tensor came from while Dynamo traces, which hides storages and `grad_fn`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime

_MAX_DEPTH = 8
_REASON = "weight is made from a sharded parameter: pass its module's shard"
_answers: list[bool] = []


def ask(question: Callable[[Tensor, list[Tensor]], bool], tensor: Tensor) -> bool:
    """Return `question(tensor, inputs)`, evaluated at trace time. This adds nothing to the graph.

    `inputs` are the real inputs of the graph from which a few built-in operations made `tensor`.
    `tensor` is real if it is an input itself, and else fake.
    """
    comptime(_evaluate)
    answer: bool = _take_answer()
    return answer


@torch.compiler.disable(reason=_REASON)  # type: ignore[untyped-decorator]
def run_eagerly(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Break the graph, and call `function` without compiling any part of it."""
    return function(*arguments, **options)


@torch.compiler.disable(reason="linear_token_loss runs eagerly: use linear_token_stats")  # type: ignore[untyped-decorator]
def run_token_loss(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Break the graph for `linear_token_loss`, whose function needs eager autograd."""
    return function(*arguments, **options)


def _evaluate(context: Any) -> None:
    question = context.get_local("question").as_python_constant()
    last = context.get_local("tensor").as_proxy().node
    nodes, inputs = {last}, []
    for _ in range(_MAX_DEPTH):
        inputs += [node.meta["grapharg"].example for node in nodes if "grapharg" in node.meta]
        built_in = [node for node in nodes if "autograd_function" not in str(node.target)]
        nodes = {parent for node in built_in for parent in node.all_input_nodes}
    tensor = inputs[0] if "grapharg" in last.meta else last.meta["example_value"]
    _answers.append(question(tensor, [each for each in inputs if isinstance(each, Tensor)]))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _take_answer() -> bool:
    return _answers.pop()
