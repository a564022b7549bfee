"""One training forward in which the head is called late, and the ways back to the stock path."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from vp_xent.integrations._logits import Form, Logits, Promise
from vp_xent.integrations._patching import Function, Patch
from vp_xent.integrations._seal import Seal


class Head(Protocol):
    """A framework's head, which is understood. `given` are its arguments beside `hidden`."""

    module: nn.Module
    owner: nn.Module  # that holds it as `name`
    name: str
    by_token: bool  # as in `Source`
    repeatable: bool  # whether `logits` gives the same after the model's forward has returned

    def split(self, *args: Any, **kwargs: Any) -> tuple[Tensor | None, dict[str, Any]]:
        """`hidden` and `given`, of a call's arguments. None if it cannot be put off."""

    def shape(self, hidden: Tensor) -> tuple[int, ...]:
        """Of the logits."""

    def result(self, logits: Logits) -> Any:
        """What the module would return."""

    def logits(self, hidden: Tensor, given: dict[str, Any]) -> Tensor: ...

    def loss(
        self, hidden: Tensor, given: dict[str, Any], target: Tensor, options: dict[str, Any]
    ) -> Tensor: ...


class _TooLate(Exception):
    """The logits are needed where they can no longer be what the stock forward would have had."""


def run(
    patch: Patch,
    model: nn.Module,
    understand: Callable[[Any], Head | str],
    stock: Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """The model's forward. `understand` gives its head, or the reason why it cannot."""
    labelled = patch.has_labels(args, kwargs)
    if not (model.training and torch.is_grad_enabled()):
        if labelled and torch.is_grad_enabled():
            patch.warn("it is in evaluation mode, where no option applies. To train, call train()")
        elif labelled and model.training and _awaits_recomputation(patch):
            patch.give_way("its whole forward runs under reentrant checkpointing")
        return stock(*args, **kwargs)
    unlabelled = "it trains without labels, so the loss is computed elsewhere"
    head = patch.retired or (understand(model) if labelled else unlabelled)
    if isinstance(head, str):
        patch.give_way(head)
        return stock(*args, **kwargs)

    stand_in = _StandIn(patch, head)
    children: dict[str, Any] = head.owner._modules
    children[head.name] = stand_in
    try:
        output = stock(*args, **kwargs)
        if not stand_in._called:
            patch.give_way(f"its loss does not come from a call of {head.name}")
        if not all([call.scored or len(call.real) > 0 for call in stand_in._calls]):
            # Or one has read them unseen, as torch.compile's own nn.CrossEntropyLoss does.
            raise _TooLate("its logits are not seen to go into a cross-entropy")
        return _settled(output)
    except _TooLate as error:
        patch.retired = str(error)
    finally:
        children[head.name] = head.module
        for call in stand_in._calls:
            call.running = False

    if not all([_is_inert(each) for each in (*args, *kwargs.values())]):
        raise RuntimeError(
            f"vp_xent cannot fuse the loss of {patch.name}: {patch.retired}. Nor can it start the "
            "forward again, which may have changed an argument such as a cache. Unpatch the model"
        )
    patch.give_way(patch.retired)
    return stock(*args, **kwargs)


class _StandIn:
    """In the place of the head, whose hooks must not run yet. Its attributes are the head's."""

    def __init__(self, patch: Patch, head: Head) -> None:
        self._patch, self._head = patch, head
        self._called, self._saving = False, _saving()
        self._calls: list[_Call] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        patch, head, self._called = self._patch, self._head, True
        hidden, given = head.split(*args, **kwargs)
        if hidden is None:
            patch.give_way(f"it calls {head.name} in a way that is not understood")
        elif _in_a_function() or _saving() != self._saving:  # a recomputation would miss this
            patch.give_way(f"it calls {head.name} under checkpointing, or in an autograd function")
        elif not torch.is_grad_enabled():
            patch.warn(f"it calls {head.name} with gradients off")
        else:
            call = _Call(patch, head, hidden, given)
            self._calls.append(call)
            dtype = hidden.dtype if call.autocast is None else call.autocast
            return head.result(
                Logits.of(Promise(call, 0, hidden, Form(), head.shape(hidden), dtype))
            )
        return head.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_head":  # not set yet
            raise AttributeError(name)
        return getattr(self._head.module, name)


class _Call:
    """A `Source` of logits: one call of the head, put off."""

    def __init__(self, patch: Patch, head: Head, hidden: Tensor, given: dict[str, Any]) -> None:
        self._patch, self._head, self._hidden, self._given = patch, head, hidden, given
        self._steps: list[tuple[int, Callable[[Tensor], Tensor]]] = []
        self._version, self._saving, self.running = _version(hidden), _saving(), True
        self.by_token, self.autocast = head.by_token, _autocast(hidden)
        sealed = head.repeatable and not torch.compiler.is_compiling()
        self.seal = Seal(head.module) if sealed else None
        self.scored = False  # whether a fused loss has come of it
        self.real: list[Tensor] = []

    def note(self, parent: int, step: Callable[[Tensor], Tensor]) -> int:
        self._steps.append((parent, step))
        return len(self._steps)

    def parameters(self) -> list[Tensor]:
        return list(self._head.module.parameters())

    def compute(self, use: str) -> None:
        """Call the stock head, and catch up on all that has been noted."""
        # An autograd function's backward leads to the placeholder, even once there are logits.
        if self.real and (not _in_a_function() or torch.is_inference_mode_enabled()):
            return
        patch = self._patch
        reason = f"its logits go into {use}" if self.running else "its output's logits are read"
        with self._as_when_called(), torch.enable_grad():
            (patch.warn if self.scored else patch.give_way)(reason)
            real = [self._head.logits(self._hidden, self._given)]
            for parent, step in self._steps:
                real.append(step(real[parent]))
        if not self.running and real[0].requires_grad:  # for a loss that may replace the fused one
            real[0].register_hook(lambda _: patch.give_way(reason))
        self.real = real

    def loss(self, hidden: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
        with self._as_when_called():
            self.scored = True
            loss = self._head.loss(hidden, self._given, target, options | self._patch.options)
        if torch.compiler.is_compiling():
            self.seal = None
        elif self.seal is not None:
            self.seal.watch(loss)
        return loss

    def _as_when_called(self) -> AbstractContextManager[Any]:
        if obstacle := self._obstacle():
            if self.running:
                raise _TooLate(obstacle)
            raise RuntimeError(
                f"{self._patch.name} is patched by vp_xent, so its training forward has no logits "
                f"to use afterwards: {obstacle}. Unpatch it, or call it in evaluation mode"
            )
        if _autocast(self._hidden) == self.autocast:
            return nullcontext()
        return torch.autocast(self._hidden.device.type, self.autocast, self.autocast is not None)

    def _obstacle(self) -> str:
        """Why the head cannot be called now as it would have been, if it cannot."""
        if not self.running:
            if self.seal is None or torch.compiler.is_compiling():
                return "only a plain head can be called again, and not under torch.compile"
            if not self.seal.is_whole():
                return "backward has begun, or its head has changed"
        if _in_a_function():
            return "its logits go into a custom autograd function, or inference mode"
        if _saving() != self._saving:
            return "its logits go into a region under activation checkpointing"
        if _version(self._hidden) != self._version:
            return "it changes the hidden states in place after calling its head"
        return ""


def _autocast(tensor: Tensor) -> torch.dtype | None:
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _version(tensor: Tensor) -> int:
    return 0 if torch.compiler.is_compiling() else tensor._version


def _in_a_function() -> bool:
    """Unlike `no_grad`, an autograd function turns off forward-mode gradients too."""
    return not torch.is_grad_enabled() and not torch._C._is_fwd_grad_enabled()


def _awaits_recomputation(patch: Patch) -> bool:
    """Whether this pass would give the loss, and another with gradients on its gradient.

    A compiled graph cannot tell that from `no_grad`. It is broken to ask, if an option is at stake.
    """
    return (bool(patch.at_stake) or not torch.compiler.is_compiling()) and _in_a_first_pass()


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="vp_xent must tell no_grad from reentrant checkpointing. To evaluate, call eval()"
)
def _in_a_first_pass() -> bool:
    return _in_a_function() and not torch.is_inference_mode_enabled()


def _saving() -> object:
    """The hooks through which autograd saves tensors, of which a checkpoint has its own."""
    if torch.compiler.is_compiling():
        return None
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def _is_inert(value: object) -> bool:
    return value is None or isinstance(value, (Tensor, int, float, str))


def _settled(output: Any) -> Any:
    """With None for the logits that were never needed. A ModelOutput then drops their key.

    Where it can, it keeps them as an attribute: a wrapper that asks for them by name then has them
    computed, and one that walks all outputs does not.
    """
    if isinstance(output, Logits):
        return None if output.promise.is_open() else output.promise.real("its output")
    if isinstance(output, Mapping) and any([isinstance(each, Logits) for each in output.values()]):
        settled = type(output)(**{key: _settled(value) for key, value in output.items()})
        for key, value in output.items():
            if isinstance(value, Logits) and value.promise.can_wait() and hasattr(settled, key):
                vars(settled)[key] = value
        return settled
    if type(output) in (tuple, list):
        return type(output)([_settled(each) for each in output])
    return output
