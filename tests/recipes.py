"""Run each recipe in the docs, as written there, against the same thing done on whole logits."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F

import vp_xent
from tests.harness import draw, error, leaf

ROOT = Path(__file__).parents[1]


def blocks_of(page, language="python"):
    """Return the page's code blocks in that language."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def code_of(page):
    """Run the page's Python blocks as a module would be, and return the names that they define."""
    names = {"torch": torch, "vp_xent": vp_xent}
    for block in blocks_of(page):
        exec(block, names)
    return names


def accumulate(recipe, hidden, weight, labels, own, head):
    batches = [(hidden[:1], labels[:1]), (hidden[1:], labels[1:])]
    return recipe(lambda states: states, own(weight), batches, **head)


def dense_accumulate(z, labels):
    return F.cross_entropy(z[:, :-1].mT, labels[:, 1:])


def rollout(labels):
    generator = torch.Generator().manual_seed(1)
    old, advantage = torch.randn(labels.shape, generator=generator), torch.tensor([1.0, -2.0, 0.5])
    return (old - 4).to(labels.device), advantage.to(labels.device)


def grpo_loss(recipe, hidden, weight, labels, own, head):
    return recipe(hidden, own(weight), labels, *rollout(labels), bonus=0.3, **head)


def dense_grpo_loss(z, labels):
    (old, advantage), scored = rollout(labels), labels[:, 1:] != -100
    policy = torch.distributions.Categorical(logits=z[:, :-1][scored])
    ratio = (policy.log_prob(labels[:, 1:][scored]) - old[:, :-1][scored]).exp()
    advantage = advantage[:, None].expand(scored.shape)[scored]
    surrogate = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return -(surrogate + 0.3 * policy.entropy()).mean()


def distillation_loss(recipe, hidden, weight, labels, own, head):
    bias = weight.new_zeros(90).index_fill(
        0, torch.arange(12, 90, device=weight.device), -torch.inf
    )
    teacher = head | {"softcap": None, "bias": own(bias)}  # it allows fewer classes than k
    targets = code_of("docs/recipes.md")["teacher_targets"](
        hidden.flip(0), own(weight), labels, **teacher
    )
    return recipe(hidden, own(weight), labels, *targets, **head)


def dense_distillation_loss(z, labels):
    scored = labels != -100
    uncapped = 20 * torch.atanh(z.detach() / 20)
    teacher = uncapped.flip(0)[scored][:, :12].softmax(-1)
    return F.kl_div(z[scored].log_softmax(-1)[:, :12], teacher, reduction="batchmean")


def loss_and_metrics(recipe, hidden, weight, labels, own, head):
    return sum(recipe(hidden, own(weight), labels, **head))


def dense_loss_and_metrics(z, labels):
    accuracy = (z.argmax(-1) == labels)[labels != -100].double().mean()
    assert 0.1 < accuracy < 0.9
    entropy = torch.distributions.Categorical(logits=z.detach()[labels != -100]).entropy()
    return F.cross_entropy(z.mT, labels) + accuracy + entropy.mean()


def kept_ids(labels):
    """Keep the label and up to four classes after it."""
    steps = torch.arange(5, device=labels.device)
    return torch.where(steps <= labels[..., None] % 5, (labels[..., None] + steps) % 90, -1)


def logprob_among_kept(recipe, hidden, weight, labels, own, head):
    return recipe(hidden, own(weight), labels, kept_ids(labels), **head).sum()


def dense_logprob_among_kept(z, labels):
    is_kept = (kept_ids(labels)[..., None] == torch.arange(90, device=z.device)).any(-2)
    return -F.cross_entropy(z.masked_fill(~is_kept, -torch.inf).mT, labels, reduction="sum")


def dpo_loss(recipe, hidden, weight, labels, own, head):
    reference = torch.tensor([-50.0, -45.0], device=labels.device)
    return recipe(hidden[:2], own(weight), labels[:2], reference, **head)


def dense_dpo_loss(z, labels):
    chosen, rejected = (F.cross_entropy(z[i, :-1], labels[i, 1:], reduction="sum") for i in (0, 1))
    return F.softplus(0.1 * ((chosen - 50) - (rejected - 45)))


RECIPES = {
    "accumulate": (accumulate, dense_accumulate),
    "grpo_loss": (grpo_loss, dense_grpo_loss),
    "distillation_loss": (distillation_loss, dense_distillation_loss),
    "loss_and_metrics": (loss_and_metrics, dense_loss_and_metrics),
    "logprob_among_kept": (logprob_among_kept, dense_logprob_among_kept),
    "dpo_loss": (dpo_loss, dense_dpo_loss),
}


def check_recipe(name, group, backend):
    hidden, weight, labels = draw((3, 20), 16, 90, spread=1.5, ignored=0.3)
    labels[:, ::2] = (hidden @ weight.T).argmax(-1)[:, ::2]
    shard, (ours, dense) = vp_xent.VocabShard.split(90, group), RECIPES[name]
    rows = slice(shard.start, shard.stop)
    head = {"shard": shard, "softcap": 20.0, "backend": backend}
    got = ours(code_of("docs/recipes.md")[name], hidden, weight, labels, lambda w: w[rows], head)
    if got.requires_grad:
        got.backward()

    x, w = leaf(hidden.double()), leaf(weight.double())
    want = dense(20 * torch.tanh(x @ w.T / 20), labels)
    want.backward()
    assert error(got, want) < 2e-5
    assert error(hidden.grad, x.grad) < 2e-5
    assert error(weight.grad[rows], w.grad[rows]) < 2e-5
