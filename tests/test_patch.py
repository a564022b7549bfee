"""Test what a patched model may do with its logits, on a small model that needs no framework."""

import copy
import functools
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.harness import BF16, DEVICE, draw, each, error, slow
from tests.patching import fused, is_lazy, warns_once
from vp_xent import cross_entropy, reference
from vp_xent.integrations._logits import Fingerprint
from vp_xent.integrations.transformers import patch, unpatch

V = 37


def plain(z, y, **options):
    return F.cross_entropy(z.view(-1, V), y.reshape(-1), **options)


class Model(nn.Module):
    def __init__(self, ending=plain):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.lm_head, self.ending = nn.Linear(16, 16), nn.Linear(16, V), ending
        self.to(DEVICE)

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, states, labels=None, cache=None):
        logits = self.lm_head(self.body(states).to(self.lm_head.weight.dtype))
        return {"loss": None if labels is None else self.ending(logits, labels), "logits": logits}


def step(model, call=None, **named):
    states, _, labels = draw((3, 5), 16, V)
    model.zero_grad()
    call = model if call is None else call
    loss = call(states.detach().to(model.body.weight), labels, **named)["loss"]
    loss.backward()
    return loss.detach(), *(each.grad for each in model.parameters())


def assert_like_stock(model, call=None, **options):
    want = step(unpatch(copy.deepcopy(model)).double())
    patch(model, **options)
    for _ in range(2):
        assert max(map(error, step(model, call), want)) < 2e-5


def ramp(z):
    return torch.linspace(0.5, 2, V, device=z.device, dtype=z.dtype)


FUSED = {
    "plain": plain,
    "scaled": lambda z, y: plain(2 * z.mul(0.4).div(3) * 5, y),
    "capped": lambda z, y: plain((torch.tanh(z * 3 / 2) * 2).div(0.7), y),
    "only tanh": lambda z, y: plain(z.tanh(), y),
    "cast": lambda z, y: plain(z.float().to(y.device), y),
    "shifted": lambda z, y: plain(z[..., :-1, :].contiguous(), y[..., 1:]),
    "masked": lambda z, y: F.cross_entropy(z[y > 9], y[y > 9]),
    "repeated": lambda z, y: F.cross_entropy(z[y[0] % 3, 1], y[y[0] % 3, 1]),
    "measured": lambda z, y: F.cross_entropy(z.reshape(z.shape[0] * z.size(1), -1), y.flatten()),
    "options": lambda z, y: plain(z, y, weight=ramp(z), label_smoothing=0.2, reduction="sum"),
    "per token": lambda z, y: plain(z, y, reduction="none").square().mean(),
    "twice": lambda z, y: plain(z, y) + plain(z / 2, y.flip(0)),
    "a module": lambda z, y: nn.CrossEntropyLoss()(z.view(-1, V), y.view(-1)),
}


@each("ending", *FUSED)
def test_what_is_fused_never_makes_logits(ending):
    model = Model(FUSED[ending])
    with fused():
        assert_like_stock(model)


class Reversed(torch.autograd.Function):
    """Only its backward shows that it has run."""

    @staticmethod
    def forward(ctx, z, factor):
        return z if factor == 1 else factor * z

    @staticmethod
    def backward(ctx, grad_output):
        return -grad_output, None


def written_through_a_view(z, y):
    flat, halved = z.view(-1, V), z / 2
    z[..., 3] = 0
    return F.cross_entropy(flat, y.view(-1)) + plain(halved, y)


def scaled_in_place(z, y):
    flat = z.view(-1, V)
    z /= 3
    return F.cross_entropy(flat, y.view(-1))


def read_without_gradients(z, y):
    with torch.no_grad():
        top = z.max()
    return top * plain(z, y)


def hooked_after_the_loss(z, y):
    loss = plain(z, y)
    z.register_hook(lambda grad: 2 * grad)
    return loss


NOT_FUSED = {
    "`add`": lambda z, y: plain(z + ramp(z), y),
    "`sub`": lambda z, y: plain(ramp(z) - z, y),
    "`mul": lambda z, y: plain(z * -1, y),
    "`mul`": lambda z, y: plain(z.mul(ramp(z)[0]), y),
    "`rdiv`": lambda z, y: plain(1 / (3 + 0 * ramp(z)) * (1 / z).tanh(), y),
    "`div`": lambda z, y: plain(z.div(2, rounding_mode="floor") + z, y),
    "`tanh`": lambda z, y: plain(z.tanh().tanh(), y),
    "`getitem`": lambda z, y: F.cross_entropy(z[0, :, 1:], y[0].clamp(max=9)),
    "`view`": lambda z, y: F.cross_entropy(z.view(3, -1), y[:, 0].abs()),
    "`cat`": lambda z, y: plain(torch.cat([z, z]), torch.cat([y, y.flip(1)])),
    "`transpose`": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "`cross_entropy`": lambda z, y: F.cross_entropy(z[0], ramp(z).softmax(0).expand(5, V)),
    "`logsumexp`": lambda z, y: plain(z, y) + z.logsumexp(-1).mean(),
    "`setitem`": written_through_a_view,
    "div`": scaled_in_place,
    "`max`": read_without_gradients,
    "custom autograd function": lambda z, y: plain(Reversed.apply(z, 2), y),
    "autograd function": lambda z, y: plain(Reversed.apply(z, 1), y),
    "function, or": lambda z, y: checkpoint(plain, z, y, use_reentrant=True),
    "checkpointing": lambda z, y: checkpoint(plain, z, y, use_reentrant=False),
    "does not pass through": hooked_after_the_loss,
    "`T`": lambda z, y: F.cross_entropy(z[0].T.T, y[0]),
}


@each("reason", *NOT_FUSED)
def test_all_else_gets_real_logits_and_one_warning(reason):
    model = Model(NOT_FUSED[reason])
    with warns_once(reason):
        assert_like_stock(model)
    assert model(*draw((3, 5), 16, V)[::2])["logits"].shape == (3, 5, V)


@pytest.mark.parametrize("read", [torch.vmap(torch.sin), torch.tensor], ids=["vmap", "tensor"])
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_read_that_skips_torch_function_restarts_the_forward(read):
    with warns_once("vmap or TorchScript"):
        assert_like_stock(Model(lambda z, y: plain(z, y) + read(z).mean()))


@each("where", "in the graph", slow("after a break"), "between graphs", slow("into a buffer"))
@pytest.mark.parametrize("read", [torch.vmap(torch.sin), torch.tensor], ids=["vmap", "tensor"])
@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:vp_xent")
def test_in_a_compiled_forward_such_a_read_restarts_or_raises(read, where):
    total = torch.zeros((), device=DEVICE)

    def ending(z, y):
        if where == "after a break":
            torch._dynamo.graph_break()
        mean = (torch.compiler.disable(read) if where == "between graphs" else read)(z).mean()
        if where == "into a buffer":
            torch._foreach_add_([total], [mean.detach()])
        return plain(z, y) + (0 if where == "into a buffer" else mean)

    torch.compiler.reset()
    compiled = torch.compile(model := Model(ending), backend="aot_eager")
    try:
        assert_like_stock(model, compiled)
    except RuntimeError as failure:  # Releases differ in which reads break the graph.
        refusal = str(failure)
    else:
        refusal = None
    assert refusal is None or (where != "between graphs" and "Pass them logits.clone()" in refusal)
    assert total.isfinite()


@pytest.mark.filterwarnings("ignore:vp_xent")
def test_torchscript_in_a_compiled_forward_restarts_it():
    torch.compiler.reset()
    sin = torch.jit.CompilationUnit("def sin(z):\n    return z.sin()\n").sin
    model = Model(lambda z, y: plain(z, y) + torch.compiler.disable(lambda: sin(z))().mean())
    assert_like_stock(model, torch.compile(model, backend="aot_eager"))


class Overwriting(Model):
    def forward(self, states, labels):
        logits = self.lm_head(hidden := self.body(states))
        self.ending(self, hidden)
        return {"loss": plain(logits, labels), "logits": logits}


@each("written", "hidden", "weight", slow("the weight's data"))
@torch.no_grad()
def test_a_compiled_forward_that_overwrites_an_operand_is_right_or_raises(written):
    writes = {
        "hidden": lambda _, hidden: hidden.mul_(2),
        "weight": lambda model, _: model.lm_head.weight[3].mul_(2),
        "the weight's data": lambda model, _: model.lm_head.weight.data.mul_(2),
    }
    torch.compiler.reset()
    inputs, model = draw((3, 5), 16, V)[::2], patch(Overwriting(writes[written]))
    compiled, want = (
        torch.compile(model, backend="aot_eager"),
        Overwriting(writes[written])(*inputs),
    )
    if written == "hidden":
        assert all(error(value, want[name]) < 2e-5 for name, value in compiled(*inputs).items())
    else:
        with pytest.raises(RuntimeError, match=r"vp_xent .* in place"):
            compiled(*inputs)


def test_the_head_may_get_hidden_states_of_any_strides():
    model = Model()
    model.body = nn.Linear(16, 32, device=DEVICE)
    model.body.register_forward_hook(lambda *call: call[2][..., ::2])
    with fused():
        assert_like_stock(model)


def test_logits_that_get_no_loss_are_returned():
    model, inputs = Model(lambda z, y: None), draw((3, 5), 16, V)[::2]
    want = model(*inputs)["logits"]
    with warns_once("not seen to go into a cross-entropy"):
        assert torch.equal(patch(model)(*inputs)["logits"], want)


def test_hidden_states_that_change_after_the_head():
    class Rewrites(Model):
        def forward(self, states, labels):
            hidden = self.body(states)
            logits = self.lm_head(hidden)
            hidden.detach().zero_()
            return {"loss": plain(logits, labels)}

    model = Rewrites()
    model.lm_head.requires_grad_(False)
    want = step(model)[:3]
    with warns_once("in place"):
        assert max(map(error, step(patch(model))[:3], want)) < 1e-6


@each("reentrant", True, False)
def test_a_head_that_is_called_under_checkpointing(reentrant):
    class Chunked(Model):
        def forward(self, states, labels):
            def loss(hidden):
                return plain(self.lm_head(hidden), labels)

            return {"loss": checkpoint(loss, self.body(states), use_reentrant=reentrant)}

    with warns_once("under checkpointing"):
        assert_like_stock(Chunked())


def test_a_whole_model_under_checkpointing_never_returns_a_loss_without_its_options():
    model, (states, _, labels) = patch(Model(), z_loss=1), draw((3, 5), 16, V)

    def loss(states):
        return model(states, labels)["loss"]

    assert checkpoint(loss, states, use_reentrant=False) == loss(states)
    with pytest.raises(ValueError, match=r"cannot apply z_loss: .* reentrant checkpointing"):
        checkpoint(loss, states, use_reentrant=True)
    want = Model()(states, labels)["loss"]
    for evaluating in torch.no_grad, torch.inference_mode:
        with evaluating():
            assert loss(states) == want
    patch(model, z_loss=0)
    with warns_once("reentrant checkpointing"):
        assert checkpoint(loss, states, use_reentrant=True) == want


def test_nor_does_a_compiled_one_whose_graph_has_served_evaluation():
    torch.compiler.reset()
    states, _, labels = draw((3, 5), 16, V)
    model = torch.compile(patch(Model(), z_loss=1), backend="eager")
    with torch.no_grad():
        assert model(states, labels)["loss"] == Model()(states, labels)["loss"]
    with pytest.raises(ValueError, match=r"cannot apply z_loss: .* reentrant checkpointing"):
        checkpoint(lambda x: model(x, labels)["loss"], states, use_reentrant=True)


def test_a_whole_graph_that_cannot_ask_says_how_to_evaluate():
    torch.compiler.reset()
    states, _, labels = draw((3, 5), 16, V)
    model = torch.compile(patch(Model(), z_loss=1), backend="eager", fullgraph=True)
    with torch.no_grad():
        with pytest.raises(RuntimeError, match=r"To evaluate, call eval\(\)"):
            model(states, labels)
        assert model.eval()(states, labels)["loss"] == Model()(states, labels)["loss"]


def test_a_later_wrapper_outlives_the_patch():
    model = patch(Model(), z_loss=1)
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda *given: {"loss": 2 * inner(*given)["loss"]})
    want = 2 * step(Model())[0]
    assert error(step(unpatch(model))[0], want) < 1e-6
    with fused():
        assert error(step(patch(model))[0], want) < 1e-6


def test_strict_raises_wherever_a_forward_with_labels_would_warn():
    with fused():
        assert_like_stock(Model(), strict=True)
    for reason in "`add`", "custom autograd function":
        with pytest.raises(ValueError, match=f"strict=True.*{reason}"):
            step(patch(patch(Model(NOT_FUSED[reason]), strict=True), host_sync=False))
    model, (states, _, labels) = patch(Model(), strict=True), draw((3, 5), 16, V)
    with pytest.raises(ValueError, match=r"strict=True.*logits are read"):
        model(states, labels)["logits"].sum()
    with torch.no_grad():
        assert torch.equal(model(states, labels)["logits"], Model()(states, labels)["logits"])
    with pytest.raises(TypeError, match="strict must be True or False"):
        patch(model, strict="yes")


def test_a_forward_that_cannot_start_again_raises():
    model = patch(Model(NOT_FUSED["custom autograd function"]))
    with pytest.raises(RuntimeError, match="Unpatch the model"):
        step(model, cache=[])


class Louder(nn.Linear):
    def forward(self, hidden):
        return 2 * super().forward(hidden)


def passed_through(function):
    return lambda head: head.register_forward_hook(lambda _, __, logits: function(logits))


class Marks(torch.autograd.Function):
    """Acts as ZeRO-3's function on a module's output."""

    @staticmethod
    def forward(ctx, z):
        return z.detach()

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output


class Stops(Marks):
    @staticmethod
    def backward(ctx, grad_output):
        return torch.zeros(grad_output.shape, dtype=grad_output.dtype, device=grad_output.device)


HEADS_THAT_READ_NOTHING = {
    "observer": lambda head: head.register_forward_hook(lambda _, __, z: z.shape and None),
    "pre-hook": lambda head: head.register_forward_pre_hook(lambda _, x: x[0].flip(1)),
    "scale": passed_through(lambda z: 2 * z),
    "marker": passed_through(Marks.apply),
    "marker and cap": passed_through(lambda z: Marks.apply(3 * z).tanh()),
    "backward hook": lambda head: head.register_full_backward_hook(lambda *_: None),
    "subclass": lambda head: setattr(head, "__class__", Louder),
    "replaced": lambda head: setattr(
        head, "forward", (lambda self, x: 2 * nn.Linear.forward(self, x)).__get__(head)
    ),
}


@each("frozen", False, True)
@each("head", *HEADS_THAT_READ_NOTHING)
def test_a_head_whose_hooks_read_no_logit_is_fused(head, frozen):
    model = Model(FUSED["shifted"])
    HEADS_THAT_READ_NOTHING[head](model.lm_head)
    want, count = step(copy.deepcopy(model).double()), 3 if frozen else 5
    model.lm_head.requires_grad_(not frozen)
    with fused():
        for _ in range(2):
            assert max(map(error, step(patch(model))[:count], want)) < 2e-5
        for evaluating in torch.no_grad, torch.inference_mode:
            with evaluating():
                assert error(model(*draw((3, 5), 16, V)[::2])["loss"], want[0]) < 2e-5


def doubled(gradients, _):
    return tuple(None if each is None else 2 * each for each in gradients)


class ThroughList(Marks):
    @staticmethod
    def backward(ctx, grad_output):
        return torch.tensor(grad_output.tolist()).to(grad_output).neg()


class ThroughData(Marks):
    @staticmethod
    def backward(ctx, grad_output):
        grad_output.data = -grad_output.data
        return grad_output


class OwnLinear(torch.autograd.Function):
    """Acts as a quantized layer's function, which calls `F.linear` with gradients off."""

    @staticmethod
    def forward(ctx, hidden, weight, bias):
        ctx.save_for_backward(hidden, weight)
        return F.linear(hidden, weight, bias)

    @staticmethod
    def backward(ctx, dz):
        hidden, weight = ctx.saved_tensors
        return -dz @ weight, dz.flatten(0, 1).T @ hidden.flatten(0, 1), dz.sum((0, 1))


def computed_by(linear):
    def forward(head, hidden):
        return linear(hidden, head.weight, head.bias)

    return lambda head: setattr(head, "forward", forward.__get__(head))


def perturbed_during_the_call(head):
    head.register_forward_pre_hook(lambda self, _: (self.weight.data.mul_(2), None)[1])
    head.register_forward_hook(lambda self, *_: (self.weight.data.div_(2), None)[1])


HEADS_THAT_READ = {
    "the gradient as a list": passed_through(ThroughList.apply),
    "the gradient's data": passed_through(ThroughData.apply),
    "the operands' gradients": passed_through(lambda z: z.grad_fn.register_hook(doubled) and None),
    "an autograd function's GEMM": computed_by(OwnLinear.apply),
    "a reentrant GEMM": computed_by(functools.partial(checkpoint, F.linear, use_reentrant=True)),
    "a checkpointed GEMM": computed_by(
        functools.partial(checkpoint, F.linear, use_reentrant=False)
    ),
    "a weight that changes back": perturbed_during_the_call,
    "the logits": passed_through(lambda z: z + ramp(z)),
    "the logits after a marker": passed_through(lambda z: Marks.apply(z).sin()),
    "the logits before a marker": passed_through(lambda z: Reversed.apply(z + 0 * z.max(), 1)),
    "the gradient in a function": passed_through(lambda z: Reversed.apply(z, 1)),
    "the gradient before a scale": passed_through(lambda z: Reversed.apply(z / 3, 1) * 2),
    "the gradient in a hook": passed_through(lambda z: z.register_hook(torch.neg) and None),
    "the gradient in a module's hook": lambda head: head.register_full_backward_pre_hook(
        lambda _, grads: (grads[0].flip(-1),)
    ),
}


@each("ending", "plain", "twice")
@each("head", *HEADS_THAT_READ)
def test_a_hook_that_reads_gets_the_stock_values(head, ending):
    model = Model(FUSED[ending])
    HEADS_THAT_READ[head](model.lm_head)
    with pytest.warns(match="computes whole logits"):
        assert_like_stock(model)


def test_a_hook_that_replaces_the_gradient_without_reading_it():
    model = Model()
    passed_through(Stops.apply)(model.lm_head)
    assert not any(gradient.any() for gradient in step(patch(model))[1:])


def test_a_hook_on_the_outputs_logits_that_reads_no_gradient():
    def call(states, labels):
        output = model(states, labels)
        output["logits"].register_hook(lambda gradient: seen.append(gradient.shape))
        return output

    model, seen = Model(FUSED["capped"]), []
    with fused():
        assert_like_stock(model, call)
    assert seen == [(3, 5, V)] * 2


def test_a_hook_may_keep_the_gradient_for_after_backward():
    model, kept = Model(), []
    model.lm_head.register_full_backward_hook(lambda _, __, grads: kept.append(grads[0]))
    step(model)
    step(patch(model))
    with warns_once("logits are read"):
        assert error(kept[1] + 0, kept[0]) < 2e-5


@torch.no_grad()
def test_a_hooks_clone_outlives_any_write():
    model, kept, inputs = Model(), [], draw((3, 5), 16, V)[::2]
    model.lm_head.register_forward_hook(lambda _, __, logits: kept.append(logits.clone()))
    model(*inputs)
    with warns_once("`clone`"):
        patch(model)(*inputs)
    model.lm_head.weight.zero_()
    assert torch.equal(*kept)


def test_a_hook_may_keep_the_logits():
    model, kept = Model(), []
    model.lm_head.register_forward_hook(lambda _, __, logits: kept.append(logits))
    step(model)
    with fused():
        step(patch(model))
    with warns_once("logits are read"):
        assert torch.equal(*kept)


def test_a_weight_that_is_whole_only_during_the_heads_call():
    """ZeRO-3 gathers it in a pre-hook, and empties the parameter in a hook."""
    model, want = Model(), step(Model().double())
    weight, values = model.lm_head.weight, model.lm_head.weight.data

    def hold(data):
        weight.data = data

    model.lm_head.register_forward_pre_hook(lambda *_: hold(values.clone()))
    model.lm_head.register_forward_hook(lambda *_: hold(values.new_empty(0)))
    with fused():
        loss = patch(model)(*draw((3, 5), 16, V)[::2])["loss"]
        assert error(torch.autograd.grad(loss, weight)[0], want[3]) < 2e-5


def test_a_parametrized_head_is_computed_once():
    model = Model()
    nn.utils.parametrizations.spectral_norm(model.lm_head)
    stock = copy.deepcopy(model).double()
    with fused():
        assert max(map(error, step(patch(model)), step(stock))) < 2e-5


def test_the_head_keeps_the_autocast_that_it_was_called_under():
    def ending(z, y):
        assert z.dtype == BF16
        with torch.autocast(DEVICE, enabled=False):
            return plain(z.float(), y)

    class Mixed(Model):
        def forward(self, states, labels):
            return {"loss": ending(self.lm_head(self.body(states)), labels)}

    with torch.autocast(DEVICE, BF16):
        want = step(Mixed())
        with fused():
            assert max(map(error, step(patch(Mixed())), want)) < 1e-2


def test_options_reach_the_loss_and_are_never_dropped():
    model, (states, _, labels) = Model(), draw((3, 5), 16, V)
    options, head = {"z_loss": 0.1, "label_smoothing": 0.2}, copy.deepcopy(model.lm_head).double()
    hidden = model.body(states).double()
    want = reference.linear_cross_entropy(hidden, head.weight, labels, bias=head.bias, **options)
    assert error(step(patch(model, memory_budget=2**20, **options))[0], want) < 2e-5
    model.ending = NOT_FUSED["`add`"]
    with pytest.raises(ValueError, match=r"cannot apply z_loss or label_smoothing: .*`add`"):
        step(model)
    assert type(model.lm_head) is nn.Linear
    with pytest.raises(ValueError, match=r"cannot apply z_loss .* without labels"):
        model(states)
    with fused():  # an option that is off leaves the model's own alone
        assert_like_stock(Model(FUSED["options"]), label_smoothing=0.0)


def test_bad_arguments_change_nothing():
    model = Model()
    before = dict(vars(model))
    with pytest.raises(TypeError, match="softcap is not an option of patch"):
        patch(model, softcap=3)
    with pytest.raises(ValueError, match="label_smoothing must be"):
        patch(model, label_smoothing=2)
    with pytest.raises(TypeError, match="must be or wrap a PreTrainedModel"):
        patch(model.body)
    assert vars(model) == before
    assert vars(unpatch(unpatch(patch(patch(model))))) == before


class Output(dict):
    """Acts like a ModelOutput: None is no key, and each value is also an attribute."""

    def __init__(self, **values):
        super().__init__({key: value for key, value in values.items() if value is not None})
        vars(self).update(values)


class Naming(Model):
    def forward(self, states, labels=None):
        logits = self.lm_head(self.body(states)) / 2
        return Output(loss=plain(logits, labels), logits=logits)


def output_of(model):
    states, _, labels = draw((3, 5), 16, V)
    return model(states.to(model.body.weight), labels)


@each("share", 0, 1)
def test_a_wrapper_that_reads_the_logits_has_them_computed(share):
    def wrapped(model):
        def call(states, labels):
            output = model(states, labels)
            own = plain(output.logits.flip(0), labels)
            return {"loss": own + output.loss if share else own}

        return step(model, call)

    want, model = wrapped(Naming().double()), patch(Naming())
    with warns_once("its output's logits are read"):
        for _ in range(2):
            assert max(map(error, wrapped(model), want)) < 2e-5
    patch(model, z_loss=1e-9)
    if share:
        assert max(map(error, wrapped(model), want)) < 2e-5
    else:
        with pytest.raises(ValueError, match=r"cannot apply z_loss: .* but not its loss"):
            wrapped(model)


def test_a_metric_may_read_the_logits_of_a_loss_with_options():
    with warns_once("its output's logits are read"):
        output = output_of(patch(Naming(), z_loss=0.1))
        assert torch.equal(output.logits.amax(-1), output_of(Naming()).logits.amax(-1))
        output.loss.backward()


def test_an_autograd_function_of_logits_that_were_read_before():
    def ending(z, y):
        return z.max().detach() * plain(Reversed.apply(z, 2), y)

    with pytest.warns(match="computes whole logits"):
        assert_like_stock(Model(ending))


def written_in_place(z):
    z /= 2
    z[..., 3] = 0
    return z


def scripted(z):
    return torch.jit.CompilationUnit("def f(z):\n    return z.sin()\n").f(z)


def under_inference_mode(z):
    with torch.inference_mode():
        top = z.max().item()
    return top * z


USES = {
    "tensor": lambda z: torch.tensor(z),
    "as_tensor": lambda z: torch.as_tensor(z, dtype=torch.float64),
    "asarray": lambda z: torch.asarray(z, copy=True, requires_grad=False),
    "data": lambda z: z.data,
    "numpy": lambda z: torch.from_numpy(z.detach().cpu().numpy()).to(DEVICE),
    "tolist": lambda z: z.new_tensor(z.tolist()),
    "pickle": lambda z: pickle.loads(pickle.dumps(z)).detach(),
    "our own loss": lambda z: cross_entropy(z, z.argmax(-1), reduction="none"),
    "vmap": torch.vmap(torch.sin),
    "TorchScript": scripted,
    "function": lambda z: Reversed.apply(z, 2),
    "identity function": lambda z: Reversed.apply(z, 1),
    "reentrant": lambda z: checkpoint(torch.sin, z, use_reentrant=True),
    "checkpoint": lambda z: checkpoint(torch.sin, z, use_reentrant=False),
    "compiled": lambda z: torch.compile(lambda x: x.sin(), backend="aot_eager")(z),
    "inference mode": under_inference_mode,
    "in place": written_in_place,
    "in a slice": lambda z: z + 0 * z[1:, 2].mul_(3).sum(),
    "sliced": lambda z: z[:, 1:].reshape(-1, V)[::2],
    "second derivative": lambda z: torch.autograd.grad(z.sin().sum(), z, create_graph=True)[0],
}


@each("compiled", False, slow(True))
@each("use", *USES)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_every_use_of_the_output_gets_the_stock_values_and_gradients(use, compiled):
    def wrapped(model):
        def call(states, labels):
            output = model(states, labels)
            return {"loss": output["loss"] + USES[use](output["logits"]).square().mean()}

        return call

    if compiled and use == "second derivative":
        pytest.skip("torch.compile has no second derivative")
    torch.compiler.reset()
    stock, model = Model(FUSED["capped"]).double(), patch(Model(FUSED["capped"]))
    call = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    with warns_once("its output's logits are read"):
        assert max(map(error, step(model, wrapped(call)), step(stock, wrapped(stock)))) < 2e-5


def test_a_compiled_step_that_reads_the_logits_keeps_its_term():
    def wrapped(model):
        def call(states, labels):
            output = model(states, labels)
            return {"loss": output["loss"] + output["logits"].logsumexp(-1).mean()}

        return call

    torch.compiler.reset()
    stock, model = Model().double(), patch(Model())
    with pytest.warns(match="computes whole logits"):
        got = step(model, torch.compile(wrapped(model), backend="aot_eager"))
    assert max(map(error, got, step(stock, wrapped(stock)))) < 2e-5


@each("part", "body", "lm_head")
def test_a_backward_for_some_inputs_includes_the_logits(part):
    def gradient(model):
        output, weight = output_of(model), getattr(model, part).weight
        (output.loss + torch.vmap(torch.sum)(output.logits).sum()).backward(inputs=[weight])
        return weight.grad

    with warns_once("its output's logits are read"):
        assert error(gradient(patch(Naming())), gradient(Naming().double())) < 2e-5


def test_hooks_on_saved_tensors_compute_no_logits():
    with fused(), torch.autograd.graph.save_on_cpu():
        assert_like_stock(Model(FUSED["capped"]))


def test_a_hook_that_the_fused_loss_would_miss_raises():
    with warns_once("`logsumexp`"):
        output = patch(Model(NOT_FUSED["`logsumexp`"]))(*draw((3, 5), 16, V)[::2])
    with pytest.raises(RuntimeError, match=r"vp_xent .* does not pass through its logits"):
        output["logits"].register_hook(torch.neg)


def test_a_loss_that_outlives_backward_keeps_no_activation_alive():
    output = output_of(patch(Naming()))
    loss, hidden = output.loss, weakref.ref(output.logits.state.call.inputs[0])
    del output
    loss.backward()
    assert hidden() is None


def test_autograd_may_start_or_end_at_the_logits():
    def gradients(model):
        output = output_of(model)
        z = output.logits
        z.retain_grad()
        (of_logits,) = torch.autograd.grad(z.square().sum(), z)
        z.sin().sum().backward(retain_graph=True)
        retained = z.grad.clone()
        roots, grad_outputs = [output.loss, z], [None, of_logits]
        return of_logits, retained, *torch.autograd.grad(roots, [*model.parameters()], grad_outputs)

    with warns_once("its output's logits are read"):
        got = gradients(patch(Naming()))
    assert max(map(error, got, gradients(Naming().double()))) < 2e-5


def test_an_output_that_is_walked_cast_or_printed_computes_no_logits():
    with fused():
        output = output_of(patch(Naming()))
        assert list(output) == ["loss", "logits"]
        assert "computed on first use" in repr(output.logits)
        assert output.logits.shape == (3, 5, V)
        assert output.logits.to(BF16).float().requires_grad


def fused_optimizer_step(model):
    step(model)
    torch.optim.AdamW(model.parameters(), fused=True).step()


WRITES = {
    "in place": lambda model: model.lm_head.bias.detach().add_(1),
    "replaced": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data + 1),
    "a row of data": lambda model: model.lm_head.weight.data[V - 1].add_(1),
    "a column of data": lambda model: model.lm_head.weight.data[:, 5].add_(1),
    "the data of a bias": lambda model: model.lm_head.bias.data[7].add_(1),
    "one element of data": lambda model: model.lm_head.weight.data[3, 2].mul_(1 + 2**-22),
    "fused optimizer": fused_optimizer_step,
}


@each("compiled", False, True)
@each("write", *WRITES)
def test_logits_that_can_no_longer_be_those_of_the_forward_raise(write, compiled):
    torch.compiler.reset()
    model, inputs = patch(Model()), draw((3, 5), 16, V)[::2]
    call = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    logits = call(*inputs)["logits"]
    WRITES[write](model)
    with pytest.raises(RuntimeError, match=r"vp_xent .* changed in place.* logits\.clone\(\)"):
        logits.sum()


@each("dtype", BF16, torch.float32, torch.float64)
@each("offset", 0, 1)
@each("rows", 300, 2042)  # The second fills the table, and leaves no bytes to be copied.
def test_the_fingerprint_notices_any_write_to_a_large_head(dtype, offset, rows):
    torch.manual_seed(0)
    weight = torch.randn(offset + rows * 64, device=DEVICE).to(dtype)[offset:].view(rows, 64)
    (fingerprint := Fingerprint()).take([weight])
    before, data = weight.clone(), weight.data
    writes = [data.neg_, lambda: data.mul_(2), lambda: data.copy_(before.roll(64, 0))]
    writes += [data.view(-1)[at].neg_ for at in range(0, data.numel(), rows)]
    writes += [data[:, column].neg_ for column in range(4)]
    writes.append(lambda: data[9, :5].copy_(before[9, [4, 1, 2, 3, 0]]))
    for write in writes:
        write()
        assert not fingerprint.matches([weight], may_wait=True)
        data.copy_(before)
        assert fingerprint.matches([weight], may_wait=True)


def test_logits_are_right_after_backward_and_outlive_a_step_if_detached():
    want, model = output_of(Naming()).logits, patch(Naming())
    output = output_of(model)
    output.loss.backward()
    assert is_lazy(kept := output.logits.detach())
    fused_optimizer_step(model)
    assert torch.equal(kept, want)


@pytest.mark.filterwarnings("ignore:vp_xent")
def test_a_head_that_holds_nan_has_not_changed():
    model = patch(Naming())
    model.lm_head.weight.data[0] = torch.nan
    assert output_of(model).logits.isnan().sum() == 3 * 5


def test_the_loss_and_the_logits_that_it_read_may_be_written_in_place():
    def call(model, states, labels):
        output = model(states.flatten(0, 1), labels.flatten())
        output["loss"] /= 4
        output["logits"] /= 2
        return {"loss": output["loss"] + output["logits"].square().mean()}

    stock, model = Model(F.cross_entropy).double(), patch(Model(F.cross_entropy))
    with warns_once("its output's logits are read"):
        got, want = (step(each, functools.partial(call, each)) for each in (model, stock))
    assert max(map(error, got, want)) < 2e-5


@each("options", {}, {"z_loss": 1e-9})
def test_evaluation_mode_with_gradients_is_fused(options):
    with fused():
        assert_like_stock(Model().eval(), **options)


@each("compiled", False, True)
@each("evaluating", torch.no_grad, torch.inference_mode)
def test_an_evaluation_is_fused_and_plain_and_its_logits_are_read_in_silence(evaluating, compiled):
    torch.compiler.reset()
    inputs, options = (
        draw((3, 5), 16, V)[::2],
        {"z_loss": 1, "label_smoothing": 0.5, "strict": True},
    )
    want, model = Model(FUSED["capped"])(*inputs), patch(Model(FUSED["capped"]), **options).eval()
    call = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    with evaluating():
        got = call(*inputs)
        assert is_lazy(kept := got["logits"].float().detach())
        assert error(got["loss"], want["loss"]) < 1e-6
        assert torch.equal(kept, want["logits"])


def test_an_evaluation_that_cannot_be_fused_warns_though_training_would_raise():
    inputs, model = draw((3, 5), 16, V)[::2], patch(Model(NOT_FUSED["`add`"]), z_loss=1).eval()
    with torch.no_grad(), warns_once("`add`"):
        assert model(*inputs)["loss"] == Model(NOT_FUSED["`add`"])(*inputs)["loss"]


@pytest.mark.filterwarnings("ignore:vp_xent")
def test_an_evaluations_logits_and_a_slice_outlive_a_step():
    want, model = output_of(Naming()).logits, patch(Naming())
    with torch.no_grad():
        evaluated = output_of(model).logits.double().detach()
    sliced = output_of(model).logits[:, 1:]
    for _ in range(2):
        fused_optimizer_step(model)
    assert torch.equal(evaluated, want.double()) and torch.equal(sliced, want[:, 1:])


@pytest.mark.filterwarnings("ignore:vp_xent")
@each("length", 1, 4, 20)
def test_a_copy_of_some_tokens_logits_holds_no_more_than_the_stock_copy(length):
    """These are computed at once, computed before the step, and given a copy of the head."""
    states, _, labels = draw((2, 21), 16, V)
    model, stock = patch(Model(FUSED["capped"])), Model(FUSED["capped"])
    model.body.register_forward_hook(
        lambda _, __, x: alive.append(weakref.ref(x.untyped_storage()))
    )
    alive, want = [], stock(states, labels)["logits"][:, -length:]
    with torch.no_grad():
        kept = model(states, labels)["logits"][:, -length:].contiguous()
    fused_optimizer_step(model)
    gc.collect()
    assert alive[0]() is None
    assert is_lazy(kept) == (length == 20)
    assert error(kept, want) < 1e-6
    assert (kept + 0).untyped_storage().size() == want.nbytes


def test_logits_that_outlive_a_step_still_notice_a_write_to_their_hidden_states():
    (states, _, labels), model, seen = draw((3, 9), 16, V), patch(Model()), []
    model.body.register_forward_hook(lambda _, __, x: seen.append(x))
    with torch.no_grad():
        logits = model(states, labels)["logits"]
    fused_optimizer_step(model)
    seen[0].zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        logits.sum()


REWRITES = {
    "data": lambda z: setattr(z, "data", z.data[1:].double() / 2),
    "transpose_": lambda z: z.transpose_(0, 1),
    "unsqueeze_": lambda z: z.unsqueeze_(0),
    "share_memory_": lambda z: z.share_memory_(),
}


@each("rewrite", *REWRITES)
@torch.no_grad()
def test_an_evaluations_logits_may_get_another_shape_or_storage(rewrite):
    got, want = output_of(patch(Naming())).logits, output_of(Naming()).logits
    for logits in got, want:
        REWRITES[rewrite](logits)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert torch.equal(got + 0, want)


PREDICTIONS = {
    "plain": lambda z, y: z.argmax(-1),
    "function": lambda z, y: torch.argmax(z, dim=2, keepdim=True),
    "shifted": lambda z, y: z[..., :-1, :].argmax(dim=-1),
    "flattened": lambda z, y: z[:, :-1].contiguous().view(-1, V).float().argmax(1),
    "reshaped": lambda z, y: z[:, ::2].reshape(-1, z.size(-1)).argmax(-1),
    "last token": lambda z, y: z[1, -1].argmax(-1),
    "masked": lambda z, y: z[y > 9].argmax(-1),
    "detached": lambda z, y: z.detach().argmax(-1),
    "positions": lambda z, y: z[:, torch.arange(5, device=DEVICE) > 0].argmax(-1),
    "gathered": lambda z, y: z[y % 3, y % 5].argmax(-1),
    "selected": lambda z, y: z.index_select(1, y[0] % 5).argmax(-1),
    "regrouped": lambda z, y: z[None].transpose(1, -2).squeeze(0).unsqueeze(-2).argmax(-1),
    "rounded": lambda z, y: z.to(BF16).argmax(-1),
}


@each("mode", torch.enable_grad, torch.no_grad, torch.inference_mode)
@each("prediction", *PREDICTIONS)
def test_an_argmax_makes_no_whole_logits(prediction, mode):
    class Capped(Model):
        def forward(self, states, labels):
            logits = (self.lm_head(self.body(states)) * 3).tanh()  # It ties many classes at 1.
            return Output(loss=plain(logits, labels), logits=logits)

    labels, model = draw((3, 5), 16, V)[2], patch(Capped(), strict=True, memory_budget=32 * V)
    want = PREDICTIONS[prediction](output_of(Capped()).logits, labels)
    with mode(), fused():
        assert torch.equal(PREDICTIONS[prediction](output_of(model).logits, labels), want)


OTHER_ARGMAXES = {
    "some classes": lambda z: z[..., 5:].argmax(-1),
    "tokens": lambda z: z.argmax(1),
    "both": lambda z: z.view(3, -1).argmax(1),
    "transposed": lambda z: z.transpose(-1, 1).argmax(-1),
    "unsqueezed": lambda z: z.unsqueeze(-1).argmax(-1),
    "picked classes": lambda z: z[..., torch.arange(V, device=DEVICE) > 5].argmax(-1),
    "with out": lambda z: torch.argmax(z, -1, out=torch.zeros(3, 5, device=DEVICE).long()),
    "bits": lambda z: z.detach().view(torch.int32).argmax(-1),
    "storage": lambda z: z.new_empty(0).set_(z.untyped_storage()),
}


@each("name", *OTHER_ARGMAXES)
def test_any_other_argmax_reads_the_logits(name):
    read = OTHER_ARGMAXES[name]
    with warns_once("logits are read"):
        assert torch.equal(
            read(output_of(patch(Naming())).logits), read(output_of(Naming()).logits)
        )


def test_a_model_may_take_its_own_accuracy():
    with fused():
        assert_like_stock(Model(lambda z, y: plain(z, y) * (2 + (z.argmax(-1) % 3).sum())))


def test_a_copy_of_the_backbone_is_free_of_the_patch():
    model, states = patch(Model(), z_loss=0.1), draw((3, 5), 16, V)[0]
    want = Model().body(states)
    for copied in copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)):
        assert torch.equal(copied(model.body)(states), want)
        with pytest.raises(ValueError, match=r"cannot apply z_loss.* bypassed"):
            copied(model).body(states)
    assert torch.equal(model.eval().body(states), want)


def test_a_fused_loss_allows_one_auxiliary_call_before_its_backward():
    def call(model, states, labels):
        return {"loss": model(states, labels)["loss"] + model.body(states).square().mean()}

    stock, model = Model().double(), patch(Model(), z_loss=1e-9)
    with fused():
        for _ in range(2):
            got, want = (step(each, functools.partial(call, each)) for each in (model, stock))
            assert max(map(error, got, want)) < 2e-5
    states, _, labels = draw((3, 5), 16, V)
    for earlier in lambda: step(model), lambda: call(model, states, labels):
        earlier()
        with pytest.raises(ValueError, match=r"z_loss.* bypassed.* output_hidden_states"):
            model.body(states)


def test_a_hook_on_all_modules_reaches_the_head():
    def doubled(module, _, result):
        return 2 * result if getattr(module, "out_features", 0) == V else None

    with nn.modules.module.register_module_forward_hook(doubled), fused():
        assert_like_stock(Model())


@pytest.mark.filterwarnings("ignore:vp_xent")
def test_the_hooks_of_the_flop_counter_do_not_drop_an_option():
    model = patch(Model(), z_loss=0.1)
    want = step(model)
    with FlopCounterMode(display=False):
        assert max(map(error, step(model), want)) < 2e-5


def test_a_data_parallel_replica_runs_itself():
    model, other = patch(Model()), Model()
    replica = model._replicate_for_data_parallel()
    replica.body, replica.lm_head = other.body, other.lm_head
    with fused():
        assert max(map(error, step(other, replica), step(Model().double()))) < 2e-5
    assert model.lm_head.weight.grad is None


def broken(z, y, classes=V):
    z = z / 2
    torch._dynamo.graph_break()
    return F.cross_entropy(z.view(-1, classes), y.view(-1))


QUICK = "capped", "broken", "autograd function", "does not pass through"


@each("ending", *QUICK, *(slow(name) for name in FUSED | NOT_FUSED if name not in QUICK))
@pytest.mark.filterwarnings("ignore:vp_xent")
def test_compiled(ending, uncached):
    torch.compiler.reset()
    model = Model((FUSED | NOT_FUSED | {"broken": broken})[ending])
    whole = ending in FUSED and ending not in ("masked", "a module")
    compiled = torch.compile(model, fullgraph=whole, backend="aot_eager")
    assert_like_stock(model, compiled)
    assert type(model.lm_head) is nn.Linear
    spared = is_lazy(compiled(*draw((3, 5), 16, V)[::2])["logits"])
    assert spared == (ending not in (*NOT_FUSED, "a module"))


@pytest.mark.slow
def test_a_graph_break_allocates_nothing_of_the_size_of_the_logits(uncached):
    torch.compiler.reset()
    model = Model(lambda z, y: broken(z, y, 8192))
    model.lm_head = nn.Linear(16, 8192, device=DEVICE)
    compiled = torch.compile(patch(model, memory_budget=2**22), backend="aot_eager")
    states, _, labels = draw(2048, 16, 8192)
    for _ in range(2):
        with torch.profiler.profile(profile_memory=True) as profile:
            compiled(states, labels)["loss"].backward()
    sizes = [
        max(each.self_cpu_memory_usage, each.self_device_memory_usage) for each in profile.events()
    ]
    assert 0 < max(sizes) < 2048 * 8192


def test_importing_needs_no_framework():
    names = {"transformers", "peft", "accelerate", "megatron", "torchtitan"}
    code = "import sys, vp_xent.integrations.transformers; print(*sys.modules)"
    assert not names & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
