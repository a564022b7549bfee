"""Run one forward in which the call of the head is deferred, or fall back to the stock path."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo.comptime import comptime

from vp_xent import cross_entropy
from vp_xent.config import spans
from vp_xent.integrations import _logits, _placeholder
from vp_xent.integrations._gate import Gate, LazyGradient, Route
from vp_xent.integrations._logits import LazyState, RecordedOp, TracedLogits
from vp_xent.integrations._patching import UNDER_TRL, Function, Patch, redirected

_STRIP_BYTES = 2**28  # for an argmax, without a memory budget


class HeadSlot(NamedTuple):
    """Says where a model keeps its head: `module` is `owner`'s child `name`.

    `call(defer, *args, **kwargs)` takes its place. That passes the arguments of `HeadCall` to
    `defer`, and returns what `module` would return with the resulting logits. For arguments that it
    does not understand, it returns None.
    """

    owner: nn.Module
    name: str
    module: nn.Module
    call: Function


def run(find: Function, patch: Patch, model: nn.Module, stock: Any, args: Any, kwargs: Any) -> Any:
    """Run the forward `stock`. `find(model)` returns a `HeadSlot`, or why none is fused."""
    head, has_grad = patch.restart_reason or find(model), torch.is_grad_enabled()
    report = patch.report_unfused if has_grad else patch.report_logits
    if isinstance(head, str):
        report(head)
        return stock(*args, **kwargs)
    calls: list[HeadCall] = []
    called, hooks = [], _logits.saved_tensor_hooks()

    def defer(hidden: Tensor, shape: Sequence[int], *others: Any, **named: Any) -> Tensor:
        if torch.compiler.is_compiling():  # The compiler drops this copy unless the model writes.
            hidden = hidden.clone()
        calls.append(call := HeadCall(patch, hidden, *others, **named))
        return call.logits(LazyState(call, 0, hidden, shape, call.autocast or hidden.dtype))

    def deferred_head(*args: Any, **kwargs: Any) -> Any:
        called.append(True)
        if has_grad and (_logits.in_autograd_function() or _logits.saved_tensor_hooks() != hooks):
            report(f"it calls {head.name} under checkpointing or a custom backward")
        elif torch.is_grad_enabled() != has_grad:
            patch.report_logits(
                f"it calls {head.name} with gradients {'off' if has_grad else 'on'}"
            )
        else:
            before, result = len(calls), head.call(defer, *args, **kwargs)
            if len(calls) == before:
                report(f"the GEMM of {head.name} is not one that can be fused")
            if result is not None:
                return result
        return head.module(*args, **kwargs)

    try:
        with redirected(head.owner._modules, head.name, head.module, deferred_head):
            output = stock(*args, **kwargs)
        comptime(_placeholder.check_writes)
        if not called:
            report(f"its loss does not come from a call of {head.name}. {UNDER_TRL}")
        # Under torch.compile, nn.CrossEntropyLoss may read its input unseen.
        if not all([each.num_losses + len(each.attached) > 0 for each in calls]):
            patch.restart_reason = "its logits are not seen to go into a cross-entropy"
    except Exception as error:
        if _placeholder.UNREADABLE in str(error):
            patch.restart_reason = _placeholder.RESTART_REASON
        if not patch.restart_reason:
            raise
    finally:
        for each in calls:
            each.running = False
    if not patch.restart_reason:
        is_final = all([not each.traced and not each.attached for each in calls])
        return output if is_final else _for_caller(output)
    given = [each for each in (*args, *kwargs.values()) if each is not None]
    if not all([isinstance(each, (Tensor, int, float, str)) for each in given]):
        raise RuntimeError(
            f"vp_xent cannot fuse the loss of {patch.name}: {patch.restart_reason}. Nor can it "
            "restart a forward that may have changed an argument such as a cache. Unpatch the model"
        )
    return run(find, patch, model, stock, args, kwargs)


class HeadCall:
    """Holds one deferred call of a head, and the operations recorded on its result.

    `fused(call, hidden, target, **options)` returns the loss. `head` is the weight and any bias if
    they stay usable after the forward, and otherwise a function from `hidden` to the stock logits.
    `by_token` says whether the tokens of the logits are laid out as those of `hidden`. The logits
    of a head `with_hooks` may pass through an autograd function: see `_gate`.
    """

    def __init__(
        self,
        patch: Patch,
        hidden: Tensor,
        fused: Function,
        head: Any,
        by_token: bool = True,
        with_hooks: bool = False,
    ) -> None:
        self.patch, self.fused, self.by_token = patch, fused, by_token
        self.with_hooks, self.has_grad = with_hooks, torch.is_grad_enabled()
        self.passed_a_function = False  # A hook has put the logits through an autograd function.
        self.repeatable = isinstance(head, list)  # Its logits can be computed after the forward.
        self.head = F.linear if self.repeatable else head
        self.inputs: list[Tensor] = [hidden, *head] if self.repeatable else [hidden]
        self.parameters = self.inputs[1:]  # The fused loss takes these, which may come from gates.
        self.running, self.traced = True, torch.compiler.is_compiling()
        kind, self.hooks = hidden.device.type, _logits.saved_tensor_hooks()
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.with_autocast = partial(torch.autocast, kind, self.autocast, self.autocast is not None)
        self.fingerprint = _logits.Fingerprint()
        self.fingerprint.take(self.inputs)
        self.ops: list[RecordedOp] = []
        self.num_losses, self.loss_ran_backward = 0, False
        # The loss sends the logits a lazy gradient if a hook may read it, or a real one if asked.
        self.sends_gradient, self.computes_gradient, self.route = with_hooks, False, Route()
        # Once computed, these hold the head's result and then that of each operation.
        self.attached: list[Tensor] = []  # These are in the autograd graph, in place of lazy ones.
        self.detached: list[Tensor] = []  # These are only the values of lazy ones.

    def logits(self, state: LazyState) -> Tensor:
        """Return what the head would have returned."""
        if self.traced:
            for operand in self.parameters:  # noqa: B007
                comptime(_placeholder.mark_deferred)
            return TracedLogits.of(state)
        state.outlives_step = not self.has_grad
        if not (self.repeatable and self.has_grad):
            return state.lazy(state.recompute, *self.inputs)  # type: ignore[no-any-return]
        pairs = [Gate.apply(x, self.route) if x.requires_grad else (x, x) for x in self.inputs]
        state.hidden, *self.parameters = [for_loss for for_loss, _ in pairs]
        return state.lazy(state.recompute, *[other for _, other in pairs])  # type: ignore[no-any-return]

    def use_operands(self, inputs: list[Tensor]) -> None:
        """Compute the logits from these operands from now on. Nothing else may write to them."""
        self.inputs, self.head, self.repeatable = inputs, F.linear, True
        self.fingerprint = _logits.Fingerprint()
        self.fingerprint.take(inputs)

    def copy_of(self, state: LazyState) -> LazyState:
        """Give a copy of some tokens' logits its own call, which holds only those tokens."""
        self._check_inputs()
        call, hidden = copy.copy(self), state.hidden.detach().to(self.inputs[0], copy=True)
        call.use_operands([hidden.contiguous(), *self.inputs[1:]])
        call.ops = [replace(op, parent=i) for i, op in enumerate(self._arithmetic(state))]
        call.num_losses = 0
        return replace(state, call=call, index=len(call.ops), hidden=call.inputs[0])

    def can_fuse(self) -> bool:
        return self.running and len(self.attached) == 0 and torch.is_grad_enabled() == self.has_grad

    def loss(self, logits: TracedLogits, target: Tensor, **options: Any) -> Tensor:
        """Compute the fused loss, with the model's own `options` and those of the patch."""
        state, options = logits.state, self.patch.merge(options)
        self._check()
        with self.with_autocast():
            loss: Tensor = self.fused(self, state.hidden, target, **state.options(), **options)
        if self.repeatable and self.has_grad and not self.traced:
            options.pop("memory_budget", None)
            unfused = partial(cross_entropy, target=target.to(loss.device), **options)
            # The caller may divide the loss in place, and `data` has a version of its own.
            loss = _logits.with_backward(loss.data, partial(self._backward, unfused), loss, logits)
            self.patch.bypass_hook.allows_one = True
        self.num_losses += 1
        return loss

    def _backward(self, unfused: Function, ctx: Any, grad_output: Tensor) -> list[Tensor | None]:
        """Pass the gradient on to the fused loss, or to the logits if theirs is being watched."""
        self.loss_ran_backward, self.patch.bypass_hook.allows_one = True, False
        if not self.sends_gradient:
            return [grad_output, None]
        of_logits = partial(_logits.vjp, unfused, logits := ctx.saved_tensors[1:], grad_output)
        if self.computes_gradient or self.num_losses > 1:
            # A gate has one fused gradient, and autograd would add up two lazy ones anyway.
            return [None, *of_logits()]
        self.route.is_diverted = True
        return [grad_output, LazyGradient.like(logits[0], lambda: of_logits()[0])]

    def compute_attached(self, use: str) -> list[Tensor]:
        """Call the head with autograd on, for an operation that the fused loss cannot absorb."""
        if len(self.attached) == 0 or (
            self.running and self.has_grad and _logits.in_autograd_function()
        ):
            self._check()
            if self.passed_a_function:  # A replay would leave out that function's backward.
                self._fail(f"its logits go through an autograd function, and then into {use}")
            keeps_options = self.num_losses > 0 and (self.running or not torch.is_grad_enabled())
            keeps_options |= not self.has_grad
            report = self.patch.report_logits if keeps_options else self.patch.report_unfused
            report(f"its logits go into {use}")
            with torch.set_grad_enabled(self.has_grad):
                self.attached = self._replay(self.inputs)
        return self.attached

    def compute_detached(self) -> list[Tensor]:
        """Return the values for an operation that autograd has already recorded on lazy logits."""
        if self.running:
            self._fail("its logits go into a custom autograd function, vmap or TorchScript")
        if not (self.attached or self.detached):
            self._check_inputs()
            if self.has_grad:  # An evaluation's logits are there to be read.
                self.patch.report_logits("its output's logits are read")
            self.compute_quietly()
        return self.detached or [each.detach() for each in self.attached]

    def compute_quietly(self) -> list[Tensor]:
        with torch.inference_mode(False), torch.no_grad():
            self.detached = self._replay(self.inputs)
        return self.detached

    def argmax(self, state: LazyState) -> Tensor:
        """Return each token's likeliest class, from the stock logits of a few tokens at a time."""
        self._check_inputs()
        ops = self._arithmetic(state)
        hidden, weight = state.hidden.detach().reshape(-1, state.hidden.shape[-1]), self.inputs[1]
        budget = min(self.patch.options.get("memory_budget") or _STRIP_BYTES, _STRIP_BYTES)
        row_bytes = 8 * max(len(weight), 1)  # An operation holds two rows of float32 logits.
        ids = hidden.new_empty(len(hidden), dtype=torch.int64)
        with torch.no_grad(), self.with_autocast():
            hidden = hidden if self.autocast else hidden.to(weight.dtype)
            for rows in spans(0, len(hidden), int(budget) // row_bytes):
                logits = F.linear(hidden[rows].to(weight.device), *self.inputs[1:])
                for op in ops:
                    logits = op(logits)
                ids[rows] = logits.argmax(1)
        return ids.view(state.shape[:-1])

    def watch_gradient(self, lazily: bool) -> None:
        """Make the fused loss's gradient pass through the logits, where a hook can see it."""
        if self.num_losses > 0:
            if self.running or self.traced or self.attached:
                self._fail("the gradient of its fused loss does not pass through its logits")
            if not (lazily and self.repeatable):
                self.compute_detached()
            self.sends_gradient = True
            self.computes_gradient |= not lazily

    def recompute(self, index: int, *inputs: Tensor) -> Tensor:
        self._check_inputs(is_stale=any(each._version for each in self.attached))
        if self.patch.loss_options and not self.loss_ran_backward:
            self.patch.report_unfused("backward has reached its logits, but not its loss")
        return self._replay(inputs, index)[index]

    def _arithmetic(self, state: LazyState) -> list[RecordedOp]:
        """Return the operations that change the values on their way from the head to `state`."""
        ops: list[RecordedOp] = []
        index = state.index
        while index:
            index = (op := self.ops[index - 1]).parent
            ops = [op] * op.changes_values + ops
        return ops

    def _replay(self, inputs: Sequence[Tensor], count: int | None = None) -> list[Tensor]:
        with self.with_autocast():
            results = [self.head(*inputs)]
            for op in self.ops[:count]:
                results.append(op(results[op.parent]))
        return results

    def _check(self) -> None:
        """Fail unless the head can enter the autograd graph here as it would have when called."""
        if self.has_grad and (
            _logits.in_autograd_function() or _logits.saved_tensor_hooks() != self.hooks
        ):
            self._fail("its logits go into a custom autograd function, or under checkpointing")
        self._check_inputs()

    def _check_inputs(self, is_stale: bool = False) -> None:
        if not (self.running or self.repeatable):
            self._fail("its head is sharded or offloaded, and so runs only inside the forward")
        # Within the forward, only a head's hooks are worth a wait to look for writes by `.data`.
        may_wait = not self.running or (self.with_hooks and self._may_wait())
        if is_stale or not self.fingerprint.matches(self.inputs, may_wait):
            self._fail(
                "its head or input has changed in place", "Either take logits.clone() earlier, or "
            )

    def _may_wait(self) -> bool:
        is_captured = self.inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()
        return self.patch.options.get("host_sync") is not False and not is_captured

    def _fail(self, reason: str, remedy: str = "To get them, ") -> NoReturn:
        """Raise an error. During the forward, `run` catches it and restarts on the stock path."""
        if self.running:
            self.patch.restart_reason = reason
        raise RuntimeError(
            f"vp_xent cannot provide the logits of {self.patch.name}: {reason}. {remedy}"
            "call unpatch(model), or run a forward without labels"
        )


def _for_caller(output: Any) -> Any:
    """Replace the logits in `output` with those that can outlive the forward and its graph."""
    if isinstance(output, TracedLogits):
        state, call = output.state, output.state.call
        if call.num_losses and not call.traced:  # These stay wrapped, so that a hook is noticed.
            return output
        return call.attached[state.index] if call.attached else TracedLogits.of(state)
    if isinstance(output, Mapping) and any([isinstance(x, TracedLogits) for x in output.values()]):
        return type(output)(**{key: _for_caller(value) for key, value in output.items()})
    if type(output) in (tuple, list):
        return type(output)([_for_caller(each) for each in output])
    return output
