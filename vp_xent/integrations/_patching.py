"""Wrapping one model's forward, in a way that copies, pickles and other wrappers all survive."""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from vp_xent import options as checked
from vp_xent.kernels import BACKENDS

Function = Callable[..., Any]

_STATE = "_vp_xent_patch"
_CHECKS: dict[str, Function] = {
    "z_loss": lambda name, value: checked.number(name, value, *checked.Z_LOSSES),
    "label_smoothing": lambda name, value: checked.number(name, value, *checked.SMOOTHINGS),
    "vocab_size": lambda name, value: checked.integer(name, value, 1),
    "memory_budget": checked.byte_count,
    "host_sync": checked.flag,
    "backend": lambda name, value: checked.one_of(name, value, BACKENDS),
}
_CHANGE_THE_LOSS = "z_loss", "label_smoothing", "vocab_size"
OPTIONS = "z_loss", "label_smoothing", "memory_budget", "host_sync", "backend"


class Patch:
    """What a patched model holds. It refers to no model, but through a forward that it covers."""

    def __init__(self, model: nn.Module, run: Function, options: dict[str, Any]) -> None:
        """`run(patch, model, stock, args, kwargs)` takes the place of each forward."""
        self.name, self.run, self.options = type(model).__name__, run, options
        self.signature = inspect.signature(model.forward)
        self.parameters = list(self.signature.parameters)
        self.covered = vars(model).get("forward")  # None for the class's own
        self.below: Patch | None = vars(model).get(_STATE)  # undone, but wrapped by someone else
        self.depth: int = 0 if self.below is None else self.below.depth + 1
        self.active = True
        self.retired = ""  # or why the model always takes the stock path
        self.warned: list[str] = []

    @property
    def at_stake(self) -> list[str]:
        """The options that the stock path would drop."""
        return [name for name in _CHANGE_THE_LOSS if name in self.options]

    def has_labels(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        named = dict(zip(self.parameters, args, strict=False)) | kwargs
        return named.get("labels") is not None

    def give_way(self, reason: str) -> None:
        """The stock loss is about to be computed, and it would lack some options."""
        if self.at_stake:
            raise ValueError(
                f"vp_xent cannot fuse the loss of {self.name}, and so cannot apply "
                f"{' or '.join(self.at_stake)}: {reason}"
            )
        self.warn(reason)

    def warn(self, reason: str) -> None:
        if reason not in self.warned:
            self.warned.append(reason)
            warnings.warn(f"vp_xent: {self.name} computes whole logits: {reason}", stacklevel=2)


def install(
    model: nn.Module, run: Function, options: dict[str, Any], known: Collection[str]
) -> None:
    for name, value in options.items():
        if name not in known:
            raise TypeError(f"{name} is not an option of patch, which takes {', '.join(known)}")
        _CHECKS[name](name, value)
    remove(model)
    options = {name: each for name, each in options.items() if each or name not in _CHANGE_THE_LOSS}
    patch = vars(model)[_STATE] = Patch(model, run, options)
    vars(model)["forward"] = _Method(_function(patch.depth, patch.signature), model)
    vars(model)["_replicate_for_data_parallel"] = partial(_replicate, model)


def remove(model: nn.Module) -> None:
    own = vars(model)
    if (patch := own.get(_STATE)) is None:
        return
    patch.active = False
    if _is_ours(own.get("forward")):  # else another wrapper holds it, and it passes calls on
        _restore(model, "forward", patch.covered)
        _restore(model, _STATE, patch.below)
    own.pop("_replicate_for_data_parallel", None)


@contextmanager
def shadowed(module: nn.Module, name: str, value: object) -> Iterator[None]:
    """This one module's method `name` is `value` for a while."""
    before = module.__dict__.get(name)
    module.__dict__[name] = value
    try:
        yield
    finally:
        _restore(module, name, before)


def is_decorated(function: object) -> bool:
    """Whether its name and module are those of another function, which it wraps."""
    return hasattr(function, "__wrapped__")


def _restore(module: nn.Module, name: str, value: object) -> None:
    if value is None:
        del module.__dict__[name]
    else:
        module.__dict__[name] = value


def _forward(depth: int, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    patch = getattr(model, _STATE, None)
    while patch is not None and patch.depth > depth:
        patch = patch.below
    covered = None if patch is None else patch.covered
    stock = partial(type(model).forward, model) if covered is None else covered
    if patch is None or not patch.active:
        return stock(*args, **kwargs)
    return patch.run(patch, model, stock, args, kwargs)


def _function(depth: int, signature: inspect.Signature) -> Function:
    """Like a class's `forward`, whose signature Trainer and `generate` read."""
    function: Any = partial(_forward, depth)
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    function.__signature__ = signature.replace(
        parameters=[receiver, *signature.parameters.values()]
    )
    function.__name__ = "forward"
    return function  # type: ignore[no-any-return]


class _Method:
    """A bound method that pickles. A closure would not even follow a deep copy.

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
