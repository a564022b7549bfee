"""This package patches other frameworks. Only each `patch` and `unpatch` is public.

The patches for Transformers and Megatron change one model, and work alike. In a forward with
labels, the head's GEMM does not run when the model calls it. The head returns `LazyLogits`, which
record what the model does to them. When they reach a cross-entropy, the fused loss runs. Any other
use computes them.

    _patching   wraps one model's forward, notices a bypass, and undoes the patch
    _deferral   runs one forward with a deferred head, or falls back to the stock path
    _logits     defines `LazyLogits`
    _gate       keeps the gradient right where the head has hooks

The patches for trl and verl replace the kernels that those libraries call, through `_globals`.
"""
