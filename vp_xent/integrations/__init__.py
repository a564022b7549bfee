"""`patch` and `unpatch` for other frameworks' models. Import the module of the one that you use.

Both work alike. In a training forward the head does not run: `_logits.Logits` stands in for its
result, and notes what the model does to it. Only when that reaches a cross-entropy is the head
called, and it then computes the fused loss inside its own hooks. Anything else gets real logits.

    _patching   wraps one model's forward, and undoes that
    _deferral   one such forward, and the way back to the stock path
    _logits     the stand-in
    _heads      the Hugging Face heads that are understood

Only `patch` and `unpatch` are public.
"""
