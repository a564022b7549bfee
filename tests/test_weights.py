"""Test weights that are not plain leaves: computed ones with a gradient buffer, and subclasses."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

from tests.harness import FP32, FP64, draw, each, error, exact, leaf
from vp_xent import cross_entropy, linear_cross_entropy


class Identity(torch.autograd.Function):
    """Mimics the function through which the Megatron patch passes its weight."""

    @staticmethod
    def forward(ctx, weight):
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return 2 * weight

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


SAME = {
    "leaf": lambda w: w,
    "rows": lambda w: w[:50],
    "layout": lambda w: w.T.contiguous().T,
    "cast": lambda w: w.to(FP64).to(FP32),
    "identity": Identity.apply,
}
COMPUTED = {
    "normalized": F.normalize,
    "rows of a product": lambda w: (2 * w)[:50],
    "rows of a custom function": lambda w: Doubled.apply(w)[:50],
    "identity of a product": lambda w: Identity.apply(2 * w),
}


def buffered_step(make, where, fullgraph):
    """Return a buffer that starts at 0, the step that adds to it, and the float64 gradient."""
    hidden, weight, target = draw(20, 16, 50)
    buffer = torch.zeros_like(weight)

    def loss_of(made):
        return linear_cross_entropy(hidden, made, target, weight_grad_buffer=buffer)

    def step():
        torch.compiler.reset()
        options = {"backend": "aot_eager", "fullgraph": fullgraph}
        if where == "in the graph":
            return torch.compile(lambda w: loss_of(make(w)), **options)(weight)
        return (loss_of if where == "eager" else torch.compile(loss_of, **options))(make(weight))

    return buffer, step, exact(hidden, weight, target, 1.0)[2]


# Dynamo reads `.grad` of an input that is no leaf, and instantiates a custom function.
quiet_dynamo = pytest.mark.filterwarnings(
    "ignore:The .grad attribute", "ignore:.*should not be instantiated"
)


@quiet_dynamo
@each("where", "eager", "in the graph", "before the graph")
@each("name", *SAME)
def test_a_buffer_serves_a_view_or_a_cast_of_a_leaf(name, where):
    buffer, step, want = buffered_step(SAME[name], where, fullgraph=True)
    step().backward()
    assert error(buffer, want) < 2e-5


@quiet_dynamo
@each("where", "eager", "in the graph", "before the graph")
@each("name", *COMPUTED)
def test_a_buffer_for_a_computed_weight_raises(name, where):
    buffer, step, _ = buffered_step(COMPUTED[name], where, fullgraph=False)
    with pytest.raises(ValueError, match="weight_grad_buffer needs a weight that is a leaf"):
        step()
    assert not buffer.any()


class Quantized(torch.Tensor):
    """Like torchao's tensors, it looks like floats and knows only a few operators."""

    @staticmethod
    def __new__(cls, like):
        return cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls(args[0])
        raise NotImplementedError(f"{function} is not implemented")


def test_a_subclass_that_cannot_be_supported_is_named():
    hidden, weight, target = draw(20, 16, 50)
    with pytest.raises(TypeError, match=r"weight is a Quantized, a tensor subclass.*dequantize"):
        linear_cross_entropy(hidden, Quantized(weight), target)
    with pytest.raises(TypeError, match="logits is a Quantized"):
        cross_entropy(Quantized(hidden), target)


def test_a_torchao_int8_weight_is_named():
    quantization = pytest.importorskip("torchao.quantization")
    hidden, _, target = draw(20, 16, 50)
    head = torch.nn.Linear(16, 50, device=hidden.device)
    quantization.quantize_(head, quantization.Int8WeightOnlyConfig())
    with pytest.raises(TypeError, match=r"weight is a \w+, a tensor subclass"):
        linear_cross_entropy(hidden, head.weight, target)
    dense = head.weight.dequantize()
    assert (
        error(linear_cross_entropy(hidden, dense, target), exact(hidden, dense, target)[0]) < 2e-5
    )


def test_a_subclass_that_passes_operators_on_is_supported():
    hidden, weight, target = draw(20, 16, 50)
    pair = TwoTensor(leaf(weight, False), 2 * leaf(weight, False))
    loss = linear_cross_entropy(leaf(hidden, False), pair, target)
    assert error(loss.b, exact(hidden, 2 * weight, target)[0]) < 2e-5
