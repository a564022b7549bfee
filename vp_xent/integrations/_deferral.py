"""One forward in which the call of the head is deferred, and the ways back to the stock path."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vp_xent import cross_entropy
from vp_xent.integrations import _logits
from vp_xent.integrations._logits import LazyState, Step, TracedLogits
from vp_xent.integrations._patching import Function, Patch, redirected

_IMMUTABLE = Tensor, int, float, str, type(None)


class Head(NamedTuple):
    """`module` is `owner`'s child `name`. It is replaced by `call(defer, *args, **kwargs)`.

    That passes the arguments of `HeadCall` to `defer`, and returns what `module` would return with
    the resulting logits. For arguments that it does not understand, it returns None.
    """

    owner: nn.Module
    name: str
    module: nn.Module
    call: Function


def run(patch: Patch, head: Head | str, stock: Function, args: Any, kwargs: Any) -> Any:
    """Run the forward `stock`. If `head` is a string, it says why the loss cannot be fused."""
    head = patch.too_late or head
    if isinstance(head, str):
        patch.fall_back(head)
        return stock(*args, **kwargs)
    calls: list[HeadCall] = []
    called, hooks = [], _logits.saved_tensor_hooks()

    def defer(hidden: Tensor, shape: Sequence[int], *others: Any) -> Tensor:
        calls.append(call := HeadCall(patch, hidden, *others))
        state = LazyState(call, 0, hidden, shape, call.autocast or hidden.dtype)
        return TracedLogits.of(state) if call.traced else state.lazy(state.recompute, *call.inputs)

    def deferred_head(*args: Any, **kwargs: Any) -> Any:
        called.append(True)
        if _logits.in_autograd_function() or _logits.saved_tensor_hooks() != hooks:
            patch.fall_back(f"it calls {head.name} under checkpointing, or in an autograd function")
        elif not torch.is_grad_enabled():
            patch.warn(f"it calls {head.name} with gradients off")
        elif (result := head.call(defer, *args, **kwargs)) is not None:
            return result
        else:
            patch.fall_back(f"it calls {head.name} in a way that is not understood")
        return head.module(*args, **kwargs)

    try:
        with redirected(head.owner._modules, head.name, head.module, deferred_head):
            output = stock(*args, **kwargs)
        if not called:
            patch.fall_back(f"its loss does not come from a call of {head.name}")
        # Under torch.compile, nn.CrossEntropyLoss reads its input unseen.
        if not all([len(each.losses + each.computed) > 0 for each in calls]):
            patch.too_late = "its logits are not seen to go into a cross-entropy"
    except Exception:
        if not patch.too_late:
            raise
    finally:
        for each in calls:
            each.running = False
    if not patch.too_late:
        is_final = all([not each.traced and not each.computed for each in calls])
        return output if is_final else _for_caller(output)
    if not all([isinstance(each, _IMMUTABLE) for each in (*args, *kwargs.values())]):
        raise RuntimeError(
            f"vp_xent cannot fuse the loss of {patch.name}: {patch.too_late}. Nor can it restart "
            "the forward, which may have changed an argument such as a cache. Unpatch the model"
        )
    return run(patch, head, stock, args, kwargs)


class HeadCall:
    """Holds one deferred call of a head, and the steps that the model has applied to its result.

    `fused(hidden, target, **options)` returns the loss. `head` is the weight and any bias if they
    stay usable after the forward, and otherwise a function from `hidden` to the stock logits.
    `by_token` says whether the tokens of the logits are laid out as those of `hidden`.
    """

    def __init__(
        self, patch: Patch, hidden: Tensor, fused: Function, head: Any, by_token: bool = True
    ) -> None:
        self.patch, self.fused, self.by_token = patch, fused, by_token
        self.repeatable = isinstance(head, list)
        self.head = F.linear if self.repeatable else head
        self.inputs: list[Tensor] = [hidden, *head] if self.repeatable else [hidden]
        self.running, self.traced = True, torch.compiler.is_compiling()
        self.autocast, self.hooks = _autocast(hidden), _logits.saved_tensor_hooks()
        self.guard = _logits.Guard()
        if not self.traced:
            self.guard.arm(self.inputs, [])
        self.steps: list[Step] = []
        self.losses: list[Tensor] = []
        self.computed: list[Tensor] = []  # These are the logits after each step, with their graph.
        self.cached: list[Tensor] = []  # These have no graph, and serve reads after the forward.

    def can_fuse(self) -> bool:
        return self.running and len(self.computed) == 0 and torch.is_grad_enabled()

    def loss(self, logits: TracedLogits, target: Tensor, **options: Any) -> Tensor:
        """Compute the fused loss, with the model's own `options` and those of the patch."""
        state, options = logits.state, self.patch.merge(options)
        self._check()
        with self._as_when_called():
            loss: Tensor = self.fused(state.hidden, target, **state.transform.options(), **options)
        if self.repeatable and not self.traced:
            options.pop("memory_budget", None)
            unfused = partial(cross_entropy, target=target.to(loss.device), **options)
            loss = _logits.apply(_LossOfLogits, loss, logits, unfused, self.guard)
        self.losses.append(loss if self.traced else loss.detach())
        return loss

    def compute(self, use: str) -> list[Tensor]:
        """Call the head with autograd on, for an operation that the fused loss cannot absorb."""
        if len(self.computed) == 0 or (self.running and _logits.in_autograd_function()):
            self._check()
            keeps_options = len(self.losses) > 0 and (self.running or not torch.is_grad_enabled())
            report = self.patch.warn if keeps_options else self.patch.fall_back
            report(f"its logits go into {use}")
            with torch.enable_grad():
                self.computed = self._replay(self.inputs)
        return self.computed

    def values(self) -> list[Tensor]:
        """Return the values for an operation that autograd has already recorded on lazy logits."""
        if self.running:
            self._fail("its logits go into a custom autograd function, vmap or TorchScript")
        if not (self.computed or self.cached):
            self._check_inputs(self.guard.backward_began)
            self.patch.warn("its output's logits are read")
            with torch.inference_mode(False), torch.no_grad():
                self.cached = self._replay(self.inputs)
        return self.cached or [each.detach() for each in self.computed]

    def watch_gradient(self) -> None:
        """Make the fused loss's gradient pass through the logits, where a hook can see it."""
        if len(self.losses) > 0:
            if self.running or self.traced or self.computed:
                self._fail("the gradient of its fused loss does not pass through its logits")
            self.values()
            self.guard.watched = True

    def recompute(self, index: int, *inputs: Tensor) -> Tensor:
        self._check_inputs(any(each._version for each in self.computed))
        if self.patch.at_stake and not self.guard.backward_began:
            self.patch.fall_back("backward has reached its logits, but not its loss")
        return self._replay(inputs, index)[index]

    def _replay(self, inputs: Sequence[Tensor], count: int | None = None) -> list[Tensor]:
        with self._as_when_called():
            results = [self.head(*inputs)]
            for step in self.steps[:count]:
                results.append(step(results[step.parent]))
        return results

    def _as_when_called(self) -> Any:
        if _autocast(self.inputs[0]) == self.autocast:
            return nullcontext()
        return torch.autocast(self.inputs[0].device.type, self.autocast, self.autocast is not None)

    def _check(self) -> None:
        """Fail unless the head can enter the autograd graph here as it would have when called."""
        if _logits.in_autograd_function():
            self._fail("its logits go into a custom autograd function, or inference mode")
        if _logits.saved_tensor_hooks() != self.hooks:
            self._fail("its logits go into a region under activation checkpointing")
        self._check_inputs(False)

    def _check_inputs(self, is_stale: bool) -> None:
        if not (self.running or self.repeatable):
            self._fail("its head is sharded or offloaded, and so runs only inside the forward")
        if is_stale or not (torch.compiler.is_compiling() or self.guard.holds(self.inputs)):
            self._fail("backward has begun, or its head or hidden states have changed in place")

    def _fail(self, reason: str) -> NoReturn:
        """Raise an error. During the forward, `run` catches it and restarts on the stock path."""
        if self.running:
            self.patch.too_late = reason
        remedy = "Read them earlier, or " if reason.startswith("backward") else "To get them, "
        raise RuntimeError(
            f"vp_xent cannot provide the logits of {self.patch.name}: {reason}. {remedy}"
            "call unpatch(model), or run another forward under no_grad"
        )


class _LossOfLogits(torch.autograd.Function):
    """Passes the gradient on to the fused loss, or to the logits if theirs is being watched."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor, unfused: Any, guard: Any) -> Tensor:
        ctx.unfused, ctx.guard = unfused, guard
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logits)
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.guard.backward_began |= grad_output is not None
        if grad_output is not None and ctx.guard.watched:
            return None, *_logits.vjp(ctx.unfused, ctx.saved_tensors, grad_output), None, None
        return grad_output, None, None, None


def _for_caller(output: Any) -> Any:
    """Replace the logits in `output` with those that can outlive the forward and its graph."""
    if isinstance(output, TracedLogits):
        state, call = output.state, output.state.call
        if call.losses and not call.traced:  # These stay wrapped, so that a hook is noticed.
            return output
        return call.computed[state.index] if call.computed else TracedLogits.of(state)
    if isinstance(output, Mapping) and any([isinstance(x, TracedLogits) for x in output.values()]):
        return type(output)(**{key: _for_caller(value) for key, value in output.items()})
    if type(output) in (tuple, list):
        return type(output)([_for_caller(each) for each in output])
    return output


def _autocast(tensor: Tensor) -> torch.dtype | None:
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
