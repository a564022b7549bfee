"""This package patches other frameworks' models. Only each `patch` and `unpatch` is public.

Both patches work alike. In a forward with labels and gradients, the head does not run when the
model calls it. It returns `LazyLogits`, which record what the model does to them. When they reach a
cross-entropy, the head computes the fused loss inside its own hooks. Any other use computes them.

    _patching   wraps one model's forward, notices a bypass, and undoes the patch
    _deferral   runs one forward with a deferred head, or falls back to the stock path
    _logits     defines `LazyLogits`
"""
