"""Wrap one model's forward, in a way that survives copies, pickles and other wrappers."""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_compiling

from vp_xent import options as checked
from vp_xent.integrations._logits import in_autograd_function
from vp_xent.kernels.selection import BACKENDS

Function = Callable[..., Any]
Model = TypeVar("Model", bound=nn.Module)

UNDER_TRL = "Under trl, call vp_xent.integrations.trl.patch() instead of patching the model"
_STATE = "_vp_xent_patch"
_LOCK = threading.Lock()
_CHECKS: dict[str, Function] = {
    "z_loss": lambda name, value: checked.number(name, value, *checked.Z_LOSSES),
    "label_smoothing": lambda name, value: checked.number(name, value, *checked.SMOOTHINGS),
    "vocab_size": lambda name, value: checked.integer(name, value, 1),
    "memory_budget": checked.byte_count,
    "host_sync": checked.flag,
    "strict": checked.flag,
    "backend": lambda name, value: checked.one_of(name, value, BACKENDS),
}
_REGULARISERS = "z_loss", "label_smoothing"
_CHANGE_THE_LOSS = *_REGULARISERS, "vocab_size"
OPTIONS = "z_loss", "label_smoothing", "memory_budget", "host_sync", "backend", "strict"


class Patch:
    """Holds a patched model's options. `run(patch, model, stock, args, kwargs)` fuses a forward."""

    def __init__(self, model: nn.Module, run: Function) -> None:
        self.name, self.run = type(model).__name__, run
        self.parameters = list(inspect.signature(model.forward).parameters)
        self.options: dict[str, Any] = {}
        self.loss_options: list[str] = []  # These name the options that the stock path would drop.
        self.strict = self.active = False
        self.restart_reason = ""  # Once a forward has had to restart, all take the stock path.
        # Each of our wrappers calls one of these, or for None the class's own forward. Only the
        # last wrapper acts. An earlier one is still there if another library has wrapped it.
        self.inner_forwards: list[Function | None] = []
        self.num_running = 0  # This counts the patched forwards under way, in all threads.
        self.bypass_hook = _BypassHook(self)
        self.handles: list[Any] = []
        self.warned: list[str] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.bypass_hook.patch = self

    def forward(self, model: nn.Module, stock: Function, args: Any, kwargs: Any) -> Any:
        labels = (dict(zip(self.parameters, args, strict=False)) | kwargs).get("labels")
        must_fuse = self.strict or len(self.loss_options) > 0
        if labels is None:
            if model.training and torch.is_grad_enabled():
                self.report_unfused("it trains without labels, so it computes no loss", False)
            return stock(*args, **kwargs)
        # This check breaks a compiled graph, so a graph makes it only where it could raise.
        checks = (
            model.training and not torch.is_grad_enabled() and (must_fuse or not is_compiling())
        )
        if checks and _in_reentrant_checkpoint():
            self.report_unfused("its whole forward runs under reentrant checkpointing")
            return stock(*args, **kwargs)
        return self.run(self, model, stock, args, kwargs)

    def merge(self, own: dict[str, Any]) -> dict[str, Any]:
        """Add the patch's options to those that the model passes to its own loss.

        A loss without gradients is a measurement, which the regularisers stay out of.
        """
        if not torch.is_grad_enabled():
            return own | {name: x for name, x in self.options.items() if name not in _REGULARISERS}
        for name in self.loss_options:
            if own.get(name) and own[name] != self.options[name]:
                raise ValueError(
                    f"vp_xent cannot apply {name}={self.options[name]}, because the loss of "
                    f"{self.name} has {name}={own[name]}. Set it in only one place"
                )
        return own | self.options

    def report_unfused(self, reason: str, labelled: bool = True) -> None:
        """Warn that the loss takes the stock path, or raise if that would drop an option."""
        if self.loss_options:
            raise ValueError(
                f"vp_xent cannot fuse the loss of {self.name}, and so cannot apply "
                f"{' or '.join(self.loss_options)}: {reason}"
            )
        self.report_logits(reason, labelled)

    def report_logits(self, reason: str, labelled: bool = True) -> None:
        """Warn once that whole logits are computed. With labels, `strict` raises instead."""
        if self.strict and labelled:
            raise ValueError(f"vp_xent: {self.name} has strict=True, but is not fused: {reason}")
        if reason not in self.warned:
            self.warned.append(reason)
            warnings.warn(f"vp_xent: {self.name} computes whole logits: {reason}", stacklevel=2)


class _BypassHook:
    """Reports a module that trains outside the patched forward. It is a forward pre-hook."""

    def __init__(self, patch: Patch | None = None) -> None:
        self.patch = patch
        self.allows_one = False  # A fused loss, which has the options, awaits its backward.

    def __reduce__(self) -> tuple[Any, ...]:
        return _BypassHook, ()  # A copy is inert, unless the model's `Patch` is copied with it.

    def __call__(self, module: nn.Module, _: Any) -> None:
        if self.patch is None or self.patch.num_running > 0 or not module.training:
            return
        # During backward, a checkpoint repeats a call that has already been checked.
        if torch.is_grad_enabled() and (is_compiling() or torch._C._current_graph_task_id() == -1):
            is_auxiliary, self.allows_one = self.allows_one, False
            if not is_auxiliary:
                self.patch.report_unfused(
                    f"a part of it trains while its patched forward is bypassed. {UNDER_TRL}. "
                    "Otherwise call the model with labels, and for an auxiliary loss also with "
                    "output_hidden_states=True"
                )


def check_options(options: dict[str, Any], known: tuple[str, ...]) -> None:
    for name, value in options.items():
        if name not in known:
            raise TypeError(f"{name} is not an option of patch, which takes {', '.join(known)}")
        _CHECKS[name](name, value)


def install(model: nn.Module, run: Function, options: Any, known: Any, watched: Any) -> None:
    """Patch `model`, and keep its earlier options. A bypass must call a module in `watched`."""
    check_options(options, known)
    own = vars(model)
    patch = own.get(_STATE) or Patch(model, run)
    options = patch.options | {"strict": patch.strict} | options
    remove(model)
    own[_STATE], patch.restart_reason = patch, ""
    patch.active, patch.strict = True, options.pop("strict")
    patch.options = {name: x for name, x in options.items() if x or name not in _CHANGE_THE_LOSS}
    patch.loss_options = [name for name in _CHANGE_THE_LOSS if name in patch.options]
    patch.handles = [module.register_forward_pre_hook(patch.bypass_hook) for module in watched]
    patch.inner_forwards.append(own.get("forward"))

    function: Any = partial(_forward, len(patch.inner_forwards))
    signature = inspect.signature(model.forward)  # Trainer and `generate` read it.
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [receiver, *signature.parameters.values()]
    function.__name__, function.__signature__ = "forward", signature.replace(parameters=parameters)
    own["forward"] = _Method(function, model)
    own["_replicate_for_data_parallel"] = partial(_replicate, model)


def remove(model: nn.Module) -> None:
    own = vars(model)
    if (patch := own.get(_STATE)) is None or not patch.active:
        return
    patch.active, patch.strict, patch.options, patch.loss_options = False, False, {}, []
    for handle in patch.handles:
        handle.remove()
    if _is_ours(own.get("forward")):  # Otherwise another wrapper holds it, and it passes calls on.
        _restore(own, "forward", patch.inner_forwards.pop())
    _restore(own, _STATE, patch if patch.inner_forwards else None)
    del own["_replicate_for_data_parallel"]


class _Redirect:
    """Takes the place of a module or a method. Each thread may send its calls somewhere else."""

    def __init__(self, original: Any, before: Any, local: Any) -> None:
        self._original, self._before, self._local, self._users = original, before, local, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._local, "target", self._original)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_original" or name.startswith("__"):  # `inspect` must see our own signature.
            raise AttributeError(name)
        return getattr(self._original, name)


class _Local:
    """Replaces `threading.local` inside a compiled graph, which no other thread can enter."""


@contextmanager
def redirected(entries: Any, name: str, original: Any, target: Function) -> Iterator[None]:
    """Send this thread's calls of `original`, which is found as `entries[name]`, to `target`."""
    traced = is_compiling()
    with nullcontext() if traced else _LOCK:
        redirect = entries.get(name)
        if traced or not isinstance(redirect, _Redirect):
            local = _Local() if traced else threading.local()
            redirect = entries[name] = _Redirect(original, redirect, local)
        redirect._users += 1
    outer, redirect._local.target = getattr(redirect._local, "target", redirect._original), target
    try:
        yield
    finally:
        redirect._local.target = outer
        with nullcontext() if traced else _LOCK:
            redirect._users -= 1
            if redirect._users == 0:
                _restore(entries, name, redirect._before)


def undirected(entry: Any) -> Any:
    """Return what `entry` was before another thread redirected it."""
    return entry._before if isinstance(entry, _Redirect) else entry


def _restore(entries: dict[str, Any], name: str, value: object) -> None:
    if value is None:
        del entries[name]
    else:
        entries[name] = value


def _forward(depth: int, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    patch = getattr(model, _STATE, None)
    forwards = [] if patch is None else patch.inner_forwards
    inner = forwards[depth - 1] if depth <= len(forwards) else None
    stock = partial(type(model).forward, model) if inner is None else inner
    if patch is None or not patch.active or depth != len(forwards):
        return stock(*args, **kwargs)
    patch.num_running += 1
    try:
        return patch.forward(model, stock, args, kwargs)
    finally:
        patch.num_running -= 1


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="vp_xent must tell no_grad from reentrant checkpointing. To evaluate, call eval()"
)
def _in_reentrant_checkpoint() -> bool:
    return in_autograd_function()


class _Method:
    """Acts as a bound method that pickles. A closure would not even follow a deep copy.

    Accelerate wraps `__func__`, or unwraps `__wrapped__`, and binds the result again. There is no
    `__dict__`, from which `functools.wraps` would copy those to another wrapper.
    """

    __slots__ = "__func__", "__self__", "__wrapped__"
    __name__ = "forward"

    def __init__(self, function: Function, model: nn.Module) -> None:
        self.__func__, self.__self__, self.__wrapped__ = function, model, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.__func__, self.__self__))


def _is_ours(forward: object) -> bool:
    function = getattr(forward, "__func__", None)
    return isinstance(function, partial) and function.func is _forward


def _replicate(model: Any) -> nn.Module:
    """nn.DataParallel's replicas are shallow copies, whose forward would be the original's."""
    replica: nn.Module = type(model)._replicate_for_data_parallel(model)
    if _is_ours(forward := model.forward):
        vars(replica)["forward"] = _Method(forward.__func__, replica)
    return replica
