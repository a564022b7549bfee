"""The fused loss inside a Hugging Face model."""

from typing import Any, TypeVar

from torch import nn

from vp_xent.integrations import _deferral, _heads, _patching

__all__ = ["patch", "unpatch"]

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, **options: Any) -> Model:
    """Make this one model's training forward compute its loss without logits, and return it.

    That is a forward in training mode, with gradients on and with `labels`. Its output's `logits`
    are computed only if they are read before backward, or are None where the head is sharded or
    compiled. Evaluation and generation are unchanged. Where the head or what follows it is not
    understood, the stock path runs, and a warning says why.

    Args:
        model: a `PreTrainedModel`, or a wrapper of one, such as PEFT's or DDP.
        options: `z_loss`, `label_smoothing`, `memory_budget`, `host_sync` and `backend`, as in
            `linear_cross_entropy`. The stock path cannot apply the first two, and so then raises.
    """
    _patching.install(_pretrained(model), _run, options, _patching.OPTIONS)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, if it was applied, and return `model`."""
    _patching.remove(_pretrained(model))
    return model


def _run(patch: _patching.Patch, model: nn.Module, *call: Any) -> Any:
    return _deferral.run(patch, model, _heads.understand, *call)


def _pretrained(model: object) -> nn.Module:
    """The outermost module that knows its head. A wrapper only passes the question on."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if hasattr(type(module), "get_output_embeddings"):
            return module
    raise TypeError(f"model must be or wrap a PreTrainedModel, got {type(model).__name__}")
