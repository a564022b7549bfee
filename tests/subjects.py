"""Give every public function one form, for the tests of what they all must do."""

import torch
import torch.nn.functional as F

import vp_xent
from tests.harness import BF16, DEVICE, cannot_take, draw, each, leaf

CLASSES, WIDTH = 600, 64
NAMES = "loss", "options", "stats", "distillation", "logits", "softmax", "modules", "sampling"
UNPLANNED = "logits", "softmax", "sampling"
every_function = each("name", *NAMES)


def plans_of_each_function(test):
    """Leave out the plans that a `Subject` in 16 bits cannot take. Some make no plan at all."""
    test = cannot_take("saved", "chunked", "in_forward", name=UNPLANNED)(test)
    test = cannot_take("saved", "in_forward", name=["options"])(test)
    return cannot_take("in_forward", name=["stats"])(test)


class Subject:
    """Maps a `batch` to a scalar. `shared` are the options that every function takes."""

    def __init__(self, name, group=None, dtype=BF16, **shared):
        torch.manual_seed(0)
        place = {"group": group, "device": DEVICE, "dtype": dtype}
        self.head = vp_xent.VocabParallelHead(WIDTH, CLASSES, **place)
        self.embedding = vp_xent.VocabParallelEmbedding(CLASSES, WIDTH, **place)
        self.weight = self.embedding.weight = self.head.weight
        self.bias = self.weight.detach()[:, 0].clone()
        self.class_weight = 1 + torch.rand(CLASSES, device=DEVICE)
        self.function, self.shared = getattr(self, name), shared
        self.options_given = shared | {"shard": self.head.shard}

    def batch(self, tokens=150, **how):
        hidden, _, target = draw(tokens, WIDTH, CLASSES, self.weight.dtype, **how)
        return hidden, target

    def step(self, hidden, target, function=None):
        """Return the scalar, and the gradients of hidden and of the weight."""
        hidden, self.weight.grad = leaf(hidden), None
        value = (function or self.function)(hidden, target)
        (100 * value).backward()
        gradient, self.weight.grad = self.weight.grad, None
        return value.detach(), hidden.grad, gradient

    def loss(self, hidden, target):
        return vp_xent.linear_cross_entropy(hidden, self.weight, target, **self.options_given)

    def options(self, hidden, target):
        options = self._of_the_logits(target) | {"label_smoothing": 0.1, "z_loss": 0.01}
        options |= {"token_weight": target % 3, "class_weight": self.class_weight, "normalizer": 77}
        return vp_xent.linear_cross_entropy(hidden, self.weight, target, **options)

    def stats(self, hidden, target):
        ids = torch.stack([target.abs(), target.abs() // 2], -1)
        options = self._of_the_logits(target) | {"entropy": True, "top_k": 2, "candidates": ids}
        options |= {"is_top1": True, "mean_logit": True, "log_sum_sq_prob": True}
        got = vp_xent.linear_token_stats(hidden, self.weight, target, **options)
        logged = got.top_logprobs[..., 1] + got.is_top1 + got.mean_logit + got.log_sum_sq_prob
        return (got.logprob + got.entropy * logged + got.candidate_logprobs.sum(-1)).mean()

    def distillation(self, hidden, target):
        teacher = vp_xent.Teacher(hidden[..., 8:].flip(-1), self.weight[:, 8:], softcap=9.0)
        options = {"beta": 0.5, "hard_weight": 0.2, "temperature": 2.0, "entropy": True}
        got = self.head.distillation_loss(hidden, target, teacher, **options, **self.shared)
        return got.loss * (got.divergence + got.cross_entropy + got.entropy).mean()

    def logits(self, hidden, target):
        return vp_xent.cross_entropy(F.linear(hidden, self.weight), target, **self.options_given)

    def softmax(self, hidden, target):
        logits, options = F.linear(hidden, self.weight), self.options_given
        both = vp_xent.softmax(logits, **options) * vp_xent.log_softmax(logits, **options)
        return (both.float().sum(-1) * (target >= 0)).mean()

    def modules(self, hidden, target):
        found = self.embedding(target.abs(), host_sync=self.shared.get("host_sync", True))
        return self.head(hidden + found, target, **self.shared)

    def sampling(self, hidden, target):
        logits = self.head(hidden, temperature=0.5, host_sync=self.shared.get("host_sync", True))
        return F.cross_entropy(logits.float().flatten(0, -2), target.flatten())

    def _of_the_logits(self, target):
        options = {"bias": self.bias, "softcap": 9.0, "shift": True}
        return self.options_given | options | {"temperature": 1 + target.abs() / CLASSES}
