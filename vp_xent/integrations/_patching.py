"""Wraps one model's forward, in a way that survives copies, pickles and other wrappers."""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from vp_xent import options as checked
from vp_xent.integrations._logits import in_autograd_function
from vp_xent.kernels.selection import BACKENDS

Function = Callable[..., Any]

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
_CHANGE_THE_LOSS = "z_loss", "label_smoothing", "vocab_size"
OPTIONS = "z_loss", "label_smoothing", "memory_budget", "host_sync", "backend", "strict"


class Patch:
    """Holds a patched model's options. `run(patch, model, stock, args, kwargs)` fuses a forward."""

    def __init__(self, model: nn.Module, run: Function) -> None:
        self.name, self.run = type(model).__name__, run
        self.parameters = list(inspect.signature(model.forward).parameters)
        self.options: dict[str, Any] = {}
        self.strict = self.active = False
        self.too_late = ""  # This is why a forward had to restart. All later ones fall back.
        # These are the forwards that each of our wrappers covers, or None for the class's own. Only
        # the last wrapper acts. An earlier one is still there if another library has wrapped it.
        self.covered: list[Function | None] = []
        self.forwards: list[None] = []  # There is one entry for each forward under way.
        self.hooks: list[Any] = []
        self.warned: list[str] = []

    @property
    def at_stake(self) -> list[str]:
        """Name the options that the stock path would drop."""
        return [name for name in _CHANGE_THE_LOSS if name in self.options]

    def forward(self, model: nn.Module, stock: Function, args: Any, kwargs: Any) -> Any:
        labels = (dict(zip(self.parameters, args, strict=False)) | kwargs).get("labels")
        if torch.is_grad_enabled():
            if labels is not None:
                return self.run(self, model, stock, args, kwargs)
            if model.training:
                self.fall_back("it trains without labels, so the loss is computed elsewhere", False)
        elif labels is not None and model.training:
            # A graph cannot tell checkpointing from no_grad. It breaks to ask if that may raise.
            asks = self.at_stake or self.strict or not torch.compiler.is_compiling()
            if asks and _in_reentrant_checkpoint():
                self.fall_back("its whole forward runs under reentrant checkpointing")
        return stock(*args, **kwargs)

    def merge(self, own: dict[str, Any]) -> dict[str, Any]:
        """Add the patch's options to those that the model passes to its own loss."""
        for name in self.at_stake:
            if own.get(name) and own[name] != self.options[name]:
                raise ValueError(
                    f"vp_xent cannot apply {name}={self.options[name]}, because the loss of "
                    f"{self.name} has {name}={own[name]}. Set it in only one place"
                )
        return own | self.options

    def fall_back(self, reason: str, labelled: bool = True) -> None:
        """Allow a loss that is not fused, unless that would drop an option."""
        if self.at_stake:
            raise ValueError(
                f"vp_xent cannot fuse the loss of {self.name}, and so cannot apply "
                f"{' or '.join(self.at_stake)}: {reason}"
            )
        self.warn(reason, labelled)

    def warn(self, reason: str, labelled: bool = True) -> None:
        if self.strict and labelled:
            raise ValueError(f"vp_xent: {self.name} has strict=True, but is not fused: {reason}")
        if reason not in self.warned:
            self.warned.append(reason)
            warnings.warn(f"vp_xent: {self.name} computes whole logits: {reason}", stacklevel=2)

    def notice_bypass(self, module: nn.Module, _: Any) -> None:
        """Fall back if `module` trains outside the patched forward. This is a forward pre-hook."""
        if self.forwards or not torch.is_grad_enabled() or not (module.training or self.at_stake):
            return
        # During backward, a checkpoint repeats a call that has already been checked.
        if torch.compiler.is_compiling() or torch._C._current_graph_task_id() == -1:
            self.fall_back(
                "a part of it runs with gradients on while its patched forward is bypassed, as "
                "under trl's trainers. Call the model itself with labels, or unpatch it"
            )


def install(model: nn.Module, run: Function, options: Any, known: Any, watched: Any) -> None:
    """Patch `model`, and keep its earlier options. A bypass must call a module in `watched`."""
    for name, value in options.items():
        if name not in known:
            raise TypeError(f"{name} is not an option of patch, which takes {', '.join(known)}")
        _CHECKS[name](name, value)
    own = vars(model)
    patch = own.get(_STATE) or Patch(model, run)
    options = patch.options | {"strict": patch.strict} | options
    remove(model)
    own[_STATE], patch.active, patch.strict, patch.too_late = patch, True, options.pop("strict"), ""
    patch.options = {name: x for name, x in options.items() if x or name not in _CHANGE_THE_LOSS}
    patch.hooks = [module.register_forward_pre_hook(patch.notice_bypass) for module in watched]
    patch.covered.append(own.get("forward"))

    function: Any = partial(_forward, len(patch.covered))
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
    patch.active, patch.strict, patch.options = False, False, {}
    for hook in patch.hooks:
        hook.remove()
    if _is_ours(own.get("forward")):  # Otherwise another wrapper holds it, and it passes calls on.
        _restore(own, "forward", patch.covered.pop())
    _restore(own, _STATE, patch if patch.covered else None)
    del own["_replicate_for_data_parallel"]


class _Redirect:
    """Takes the place of a module or a method. Each thread may send its calls somewhere else."""

    def __init__(self, original: Any, before: Any, local: Any) -> None:
        self._original, self._before, self._local, self._users = original, before, local, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        target = getattr(self._local, "target", None)
        return (self._original if target is None else target)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_original" or name.startswith("__"):  # `inspect` must see our own signature.
            raise AttributeError(name)
        return getattr(self._original, name)


class _Local:
    """Replaces `threading.local` inside a compiled graph, which no other thread can enter."""


@contextmanager
def redirected(entries: Any, name: str, original: Any, target: Function) -> Iterator[None]:
    """Send this thread's calls of `original`, which is found as `entries[name]`, to `target`."""
    traced = torch.compiler.is_compiling()
    with nullcontext() if traced else _LOCK:
        redirect = entries.get(name)
        if traced or not isinstance(redirect, _Redirect):
            local = _Local() if traced else threading.local()
            redirect = entries[name] = _Redirect(original, redirect, local)
        redirect._users += 1
    outer, redirect._local.target = getattr(redirect._local, "target", None), target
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
    covered = patch.covered[depth - 1] if patch and depth <= len(patch.covered) else None
    stock = partial(type(model).forward, model) if covered is None else covered
    if patch is None or not patch.active or depth != len(patch.covered):
        return stock(*args, **kwargs)
    patch.forwards.append(None)
    try:
        return patch.forward(model, stock, args, kwargs)
    finally:
        patch.forwards.pop()


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="vp_xent must tell no_grad from reentrant checkpointing. To evaluate, call eval()"
)
def _in_reentrant_checkpoint() -> bool:
    return in_autograd_function() and not torch.is_inference_mode_enabled()


class _Method:
    """Acts as a bound method that pickles. A closure would not even follow a deep copy.

    Accelerate wraps `__func__`, or unwraps `__wrapped__`, and binds the result again. There is no
    `__dict__`, from which `functools.wraps` would copy those to another wrapper.
    """

    __slots__ = "__func__", "__self__"
    __name__ = "forward"

    def __init__(self, function: Function, model: nn.Module) -> None:
        self.__func__, self.__self__ = function, model

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    @property
    def __wrapped__(self) -> Function:
        return self.__func__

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
