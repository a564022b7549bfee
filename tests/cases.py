"""Draw random calls with every option, and compare them with float64 on any number of ranks."""

import math
import random
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import vp_xent
from tests.harness import BF16, DEVICE, FP16, FP32, FP64, for_reference, leaf, scheduled
from vp_xent import VocabShard, reference
from vp_xent.distributed import collectives
from vp_xent.planner import MIB

# Relative, in the 2-norm.
VALUE_ERROR = {BF16: 2e-5, FP16: 2e-5, FP32: 2e-5, FP64: 1e-11}
GRADIENT_ERROR = {BF16: 4.5e-3, FP16: 8e-4, FP32: 2e-5, FP64: 1e-11}
DIFFERENTIABLE = "logprob", "lse", "entropy", "candidate_logprobs"
LOGGED = {"is_top1": True, "mean_logit": True, "log_sum_sq_prob": True}
RANDOM = "random"  # in the place of an option's value: a tensor, to be drawn from the seed


@dataclass
class Case:
    shape: tuple  # of the target
    width: int
    rows: list  # on each rank, padding included
    classes: int
    dtype: torch.dtype
    options: dict
    stats: tuple | None = None  # the statistics that get a grad_output; None for the loss
    requires_grad: tuple = (True, True, True)  # hidden, weight and bias
    schedule: str | None = None  # None leaves it to the budget
    spread: float = 3.0
    ignored: float = 0.3
    seed: int = 0
    layout: int = 0  # the seed of the strides
    objective: bool = False  # whether `linear_token_loss` gets a random function of `stats`
    teacher: dict | None = None  # for a distillation: see `teacher_of`


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def cases(backend, ranks=1, draw=None):
    # Hypothesis would mostly vary the simplest case. This spreads its draws evenly.
    return st.randoms(use_true_random=True).map(
        lambda rng: (draw or draw_case)(rng, backend, ranks)
    )


def draw_case(rng, backend, ranks=1, sizes=None):
    """Draw a case. `sizes` may draw the parts that compile little: counts, schedule and data."""
    sizes = sizes or rng

    def some(**choices):
        return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.45}

    options = {"backend": backend} | some(
        bias=[RANDOM],
        logit_scale=[0.125, 1.7],
        softcap=[2.0, 30.0, 500.0],
        temperature=[0.7, RANDOM],
        shift=[True],
        ignore_index=[0, -1],
        weight_grad_buffer=[RANDOM],
        host_sync=[False],
    )
    options["hidden_mode"] = rng.choice(["replicated", "sequence", "partial"])
    classes = sizes.choice([sizes.randint(2, 40), *(sizes.randint(41, 1300) for _ in range(3))])
    stats, objective = None, False
    if rng.random() < 0.5:
        options |= some(entropy=[True], candidates=[1, 3, 9])
        options |= some(is_top1=[True], mean_logit=[True], log_sum_sq_prob=[True])
        options |= some(top_k=[min(k, classes) for k in (1, 2, 5, 32, 1024)])
        stats = tuple(name for name in DIFFERENTIABLE if rng.random() < 0.6)
        if objective := rng.random() < 0.5:
            options |= some(normalizer=[41, RANDOM])
    else:
        options |= some(token_weight=[RANDOM], class_weight=[RANDOM])
        options |= some(label_smoothing=[0.1, 1.0], z_loss=[1e-4, 0.1])
        options["reduction"] = rng.choice(["mean", "mean", "sum", "none"])
        if options["reduction"] == "mean":
            options |= some(normalizer=[41, RANDOM])

    length = ranks * math.ceil(sizes.choice([sizes.randint(1, 8), sizes.randint(9, 100)]) / ranks)
    shape, options["sequence_dim"] = rng.choice(
        [((length,), -1), ((3, length), -1), ((length, 2), 0), ((2, length, 1), 1)]
    )
    cuts = sorted(sizes.choice([0, sizes.randint(0, classes), classes]) for _ in range(ranks - 1))
    cuts = [0, *cuts, classes + rng.choice([0, 7])]
    schedule = sizes.choice([None, "saved", "recomputed", "chunked", "in_forward", "in_forward"])
    if schedule is None:
        options["memory_budget"] = sizes.choice([0, 1.5 * MIB, 2 * MIB])
    return Case(
        shape,
        width=rng.choice([5, 33, 64, 96]),
        rows=[stop - start for start, stop in pairwise(cuts)],
        classes=classes,
        dtype=rng.choice([BF16, BF16, FP16, FP32] + [FP64] * (backend == "torch")),
        options=options,
        stats=stats,
        requires_grad=tuple(rng.random() < 0.85 for _ in range(3)),
        schedule=schedule,
        spread=sizes.choice([0.3, 3.0, 3.0, 10.0]),
        ignored=sizes.choice([0.0, 0.3, 0.3, 0.8]),
        seed=sizes.randrange(2**31),
        layout=rng.randrange(2**31),
        objective=objective,
    )


def draw_distillation(rng, backend, ranks=1, sizes=None):
    """Draw a case of the loss, and give it a teacher in the place of the loss's own options."""
    while (case := draw_case(rng, backend, ranks, sizes)).stats is not None:
        pass
    for name in "class_weight", "label_smoothing", "z_loss", "temperature":
        case.options.pop(name, None)
    case.options |= {
        "beta": rng.choice([0.0, 0.0, 1.0, 1.0, 0.5, 0.02, 0.9]),
        "hard_weight": rng.choice([0.0, 0.0, 0.0, 0.3, 1.0]),
        "temperature": rng.choice([1.0, 0.7, 2.0]),
        "entropy": rng.random() < 0.5,
    }
    case.teacher = {"dtype": case.dtype, "gap": rng.choice([1.0, 8.0, None, "near"])}
    if case.teacher["gap"] == "near":  # The logits' own rounding decides how near it can be.
        case.teacher["gap"] = {BF16: 0.01, FP16: 0.03, FP32: 1.0, FP64: 1e-2}[case.dtype]
    elif case.teacher["gap"] is None:
        others = [BF16, FP32] + [FP64] * (backend == "torch")
        case.teacher |= {"dtype": rng.choice([case.dtype, *others]), "bias": rng.random() < 0.5}
        case.teacher |= {
            "softcap": rng.choice([None, 20.0]),
            "temperature": rng.choice([None, 1.5]),
        }
    return case


def teacher_of(case, hidden, weight, options):
    """Return a head whose logits differ from the student's by about `gap`, or an unrelated one."""
    generator, more = torch.Generator().manual_seed(case.seed + 2), 24
    settings = dict(case.teacher)
    gap, dtype = settings.pop("gap"), settings.pop("dtype", case.dtype)
    states = torch.randn(*case.shape, more, generator=generator).to(DEVICE) + 0 * hidden[..., :1]
    rows = torch.randn(case.classes, more, generator=generator).to(DEVICE) / more**0.5
    if gap is None:
        bias = rows[:, 0].to(dtype) if settings.pop("bias", False) else None
        return vp_xent.Teacher((3 * states).to(dtype), rows.to(dtype), bias, 0.8, **settings)
    states, rows = torch.cat([hidden, gap * states], -1), torch.cat([weight, rows], 1)
    shared = {name: options[name] for name in options.keys() & {"bias", "logit_scale", "softcap"}}
    return vp_xent.Teacher(states.to(dtype), rows.to(dtype), **shared)


def laid_out(tensor, seed):
    """Return the same values as they are, transposed, at an odd address, or with gaps of -1."""
    kind = random.Random(seed).randrange(6)
    if not torch.is_tensor(tensor) or not tensor.dim() or kind < 3:
        return tensor
    *rows, columns = tensor.shape
    if kind == 3:
        place = tensor.new_empty(columns, *rows).movedim(0, -1)
    else:
        padded = tensor.new_full((*rows, 2 * columns + 1), -1)
        place = padded[..., 1 : columns + 1] if kind == 4 else padded[..., 1::2]
    return leaf(place.copy_(tensor.detach()), tensor.requires_grad)


def inputs_of(case):
    """Return the whole hidden, weight and target, and the options. Ignored tokens hold garbage."""
    generator = torch.Generator().manual_seed(case.seed)
    shape, classes, options = case.shape, case.classes, dict(case.options)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def uniform(*shape):
        return torch.rand(shape, generator=generator)

    ignore_index = options.get("ignore_index", -100)
    target = (classes * uniform(*shape)).long().clamp(max=classes - 1)
    target[uniform(*shape) < case.ignored] = ignore_index
    unlabelled = ignored = target == ignore_index
    if options.get("shift"):
        ignored = unlabelled.roll(-1, options.get("sequence_dim", -1))
        ignored.select(options.get("sequence_dim", -1), -1).fill_(True)
    hidden = (case.spread * normal(*shape, case.width)).masked_fill(ignored[..., None], math.nan)
    weight = normal(classes, case.width) / case.width**0.5
    if options.get("is_top1"):  # Make some labels win.
        labels = target.roll(-1 * options.get("shift", 0), options.get("sequence_dim", -1))
        lead = 4 * case.spread * (uniform(*shape, 1) < 0.3)
        hidden += lead * F.normalize(weight[labels.clamp(min=0)], dim=-1)

    drawn = {
        "bias": leaf(normal(classes).to(DEVICE, case.dtype), case.requires_grad[2]),
        "temperature": (0.5 + uniform(*shape)).masked_fill(ignored, 0),
        "token_weight": (0.5 + normal(*shape)).masked_fill(unlabelled, math.nan),
        "class_weight": 2 * uniform(classes),
        "normalizer": torch.tensor(23),
        "weight_grad_buffer": normal(classes, case.width),
    }
    options |= {name: drawn[name].to(DEVICE) for name in drawn if options.get(name) == RANDOM}
    if count := options.get("candidates"):
        ids = (classes * uniform(*shape, count)).long().clamp(max=classes - 1)
        ids = torch.where(uniform(*shape, count) < 0.3, ids.flip(-1), ids)  # repeats
        ids = torch.where(uniform(*shape, count) < 0.1, target.clamp(min=0)[..., None], ids)
        ids = ids.masked_fill(uniform(*shape, count) < 0.15, -1)  # padding
        options["candidates"] = ids.masked_fill(ignored[..., None], -7).to(DEVICE)
    for name in options.keys() & {"temperature", "token_weight", "class_weight", "candidates"}:
        options[name] = laid_out(options[name], case.layout + len(name))
    leaves = [
        leaf(each.to(DEVICE, case.dtype), on)
        for each, on in zip((hidden, weight), case.requires_grad, strict=False)
    ]
    if case.teacher:
        options["teacher"] = teacher_of(case, *leaves, options)
    return *leaves, laid_out(target.to(DEVICE), case.layout), options


def objective_of(case, names, size=False):
    """Return a random function of those statistics, and its tensors. `size` drops all signs."""
    generator = torch.Generator().manual_seed(case.seed + 1)
    advantage = torch.randn(case.shape[0], *[1] * (len(case.shape) - 1), generator=generator)
    weights = torch.randn(*case.shape, len(DIFFERENTIABLE), generator=generator)
    weights[..., DIFFERENTIABLE.index("entropy")] *= random.Random(case.seed).choice([0.05, 1])

    def function(stats, advantage, weights):
        total = 0 * stats.logprob
        for name, weight in zip(DIFFERENTIABLE, weights, strict=True):
            if name in names and (value := getattr(stats, name)) is not None:
                value = value.nan_to_num(neginf=0)
                term = (advantage + weight) * (value + (value / 4).tanh())
                if name == "entropy":
                    term = weight * value
                total = (
                    total
                    + (term.abs() + stats.lse.abs() * (name != "logprob") if size else term).sum()
                )
        logged = [
            getattr(stats, name) for name in ("mean_logit", "log_sum_sq_prob", "top_logprobs")
        ]
        return total * (1 + sum(x.mean().tanh() for x in logged if x is not None) / 8)

    return function, advantage.to(DEVICE), weights.to(DEVICE)


def evaluate_objective(case, library, *inputs, **options):
    """Do the same as `evaluate`. The reference gives a term for each statistic."""
    loss, stats = library.linear_token_loss(*inputs, *objective_of(case, case.stats), **options)
    results = {name: value for name, value in stats._asdict().items() if value is not None}
    assert not any(value.requires_grad for value in results.values())
    terms = [loss]
    if library is reference:
        parts = [objective_of(case, [name]) for name in case.stats or ["nothing"]]
        terms = [library.linear_token_loss(*inputs, *part, **options)[0] for part in parts]
    return results | {"loss": loss}, [130 * term for term in terms if term.requires_grad]


def evaluate(case, library, hidden, weight, target, options):
    """Return the results by name, and a scalar term for each that gets a `grad_output`."""
    if case.objective:
        return evaluate_objective(case, library, hidden, weight, target, **options)
    if case.teacher:
        results = library.linear_distillation_loss(hidden, weight, target, **options)._asdict()
        assert not any(x is not None and x.requires_grad for x in list(results.values())[1:])
    elif case.stats is None:
        results = {"loss": library.linear_cross_entropy(hidden, weight, target, **options)}
    else:
        results = library.linear_token_stats(hidden, weight, target, **options)._asdict()
    results = {name: value for name, value in results.items() if value is not None}
    generator, terms = torch.Generator().manual_seed(case.seed), []
    for name in results.keys() & set(("loss",) if case.stats is None else case.stats):
        generator.manual_seed(case.seed + len(name) + ord(name[0]))
        grad_output = torch.randn(results[name].shape, generator=generator).to(results[name])
        # With a loss scale, which float16 gradients need to stay out of their subnormal range.
        scale = 100 if case.options.get("reduction") == "mean" else 8
        if case.teacher and case.dtype == FP16:  # A small divergence has small gradients.
            scale /= min(case.teacher["gap"] or 1, 1) * case.options.get("logit_scale", 1) ** 0.5
        terms.append((results[name] * scale * (grad_output if grad_output.dim() else 1.3)).sum())
    return results, [term for term in terms if term.requires_grad]


def own_rows(whole, shard):
    """Return this rank's rows, with NaN for padding."""
    padded = torch.cat([whole, whole.new_full((shard.stop, *whole.shape[1:]), math.nan)])
    return leaf(padded[shard.start : shard.stop].clone(), whole.requires_grad)


def all_rows(own, shard):
    """Assemble the whole gradient, in float64, from each rank's rows."""
    whole = own.new_zeros(shard._bounds[-1], *own.shape[1:], dtype=FP64)
    whole[shard.start : shard.stop] = own
    if shard.group is not None:
        dist.all_reduce(whole, group=shard.group)
    assert not whole[shard.vocab_size :].any(), "padding has a gradient"
    return whole[: shard.vocab_size]


def run_sharded(case, group, hidden, weight, target, options, loss_scale=1):
    """Return our results, and our gradients reassembled from the ranks' shards."""
    rank, ranks, options = collectives.rank(group), collectives.size(group), dict(options)
    shard = options["shard"] = VocabShard.gather(case.rows[rank], group, case.classes)
    mode, dim = options.get("hidden_mode"), options.get("sequence_dim", -1) % target.dim()

    own = hidden.chunk(ranks, dim)[rank] if mode == "sequence" else hidden
    leaves = {"hidden": leaf(own, hidden.requires_grad), "weight": own_rows(weight, shard)}
    if "bias" in options:
        leaves["bias"] = own_rows(options["bias"], shard)
    leaves = {name: laid_out(each, case.layout + ord(name[0])) for name, each in leaves.items()}
    options |= {"bias": leaves["bias"]} if "bias" in leaves else {}
    if teacher := options.get("teacher"):
        own = teacher.hidden.chunk(ranks, dim)[rank] if mode == "sequence" else teacher.hidden
        options["teacher"] = teacher._replace(
            hidden=laid_out(own, case.layout + 1),
            weight=laid_out(own_rows(teacher.weight, shard), case.layout + 2),
            bias=None if teacher.bias is None else own_rows(teacher.bias, shard),
        )
    if "weight_grad_buffer" in options:
        before = own_rows(options["weight_grad_buffer"], shard).nan_to_num(0) / 1024
        options["weight_grad_buffer"] = laid_out(before.clone(), case.layout - 1)
    with nullcontext() if case.schedule is None else scheduled(case.schedule, must_run=False):
        results, terms = evaluate(
            case, vp_xent, leaves["hidden"], leaves["weight"], target, options
        )
        if terms:
            (loss_scale * sum(terms)).backward()

    assert all(each.grad is None or each.grad.dtype == case.dtype for each in leaves.values())
    gradients = {name: each.grad for name, each in leaves.items() if each.grad is not None}
    if "weight_grad_buffer" in options:
        assert "weight" not in gradients
        if not torch.equal(options["weight_grad_buffer"], before) or (
            terms and case.requires_grad[1]
        ):
            gradients["weight"] = options["weight_grad_buffer"].double() - before
    for name, value in results.items():
        assert (collectives.all_gather(value.detach(), group) == value).all(), name
    for name, value in gradients.items():
        if name != "hidden":
            gradients[name] = all_rows(value, shard)
            continue
        parts = collectives.all_gather(value, group).double()
        assert mode in ("sequence", "partial") or (parts == parts[0]).all()
        joined = {"sequence": torch.cat(list(parts), dim), "partial": parts.sum(0)}
        gradients[name] = joined.get(mode, parts[0])
    return results, {name: value / loss_scale for name, value in gradients.items()}


def run_exact(case, hidden, weight, target, options):
    """Return the float64 results, and each gradient with the size to judge its error against."""
    x, w = hidden.detach().double().nan_to_num(0), weight.detach().double()
    options = for_reference(options)
    bias = options.pop("bias", None)
    u = leaf(F.linear(x, w, bias))  # with an identity for a weight, its gradient is dlogits
    results, terms = evaluate(case, reference, u, torch.eye(case.classes).to(u), target, options)
    if not terms:
        return results, {}
    dlogits_terms = [torch.autograd.grad(term, u, retain_graph=True)[0] for term in terms]

    def chain(du, x, w):
        flat = du.flatten(0, -2)
        return du @ w, flat.T @ x.flatten(0, -2), flat.sum(0)

    # In a tiny draw terms cancel by chance, so it is judged against the sum of their sizes.
    du = sum(dlogits_terms)
    sizes = gradients = chain(du, x, w)
    if min(du.any(-1).sum(), case.classes, case.width) < 32:
        sizes = chain(sum(map(abs, dlogits_terms)), x.abs(), w.abs())
    requires_grad = *case.requires_grad[:2], case.requires_grad[2] and bias is not None
    named = zip(("hidden", "weight", "bias"), requires_grad, gradients, sizes, strict=True)
    return results, {name: (want, size.norm()) for name, on, want, size in named if on}


def _loss_scale(case, gradients):
    """Return a further scale for a draw with a gradient near float16's subnormal range.

    Such a draw has only a few tokens, all confident. A `GradScaler` would raise its scale too.
    """
    sizes = [size / want.numel() ** 0.5 for want, size in gradients.values()]
    if case.dtype != FP16 or not sizes or not 0 < min(sizes) < 2**-13:
        return 1
    return 2 ** max(math.floor(-math.log2(max(sizes))) - 4, 0)


def errors_of(case, group=None):
    """Return the error of each result and gradient, as a fraction of its tolerance."""
    inputs = hidden, weight, target, options = inputs_of(case)
    wanted, wanted_gradients = run_exact(case, *inputs)
    results, gradients = run_sharded(case, group, *inputs, _loss_scale(case, wanted_gradients))
    assert (results.keys(), gradients.keys()) == (wanted.keys(), wanted_gradients.keys())

    def again(function, *arguments, **changes):
        fp64, given = (hidden.detach().double(), weight.detach().double()), for_reference(options)
        if function is reference.linear_token_stats:
            given.pop("normalizer", None)
        return function(*fp64, target, *arguments, **given | changes)

    def share(got, want, size, allowed):
        assert got.shape == want.shape
        return ((got.double() - want).norm() / size.clamp(min=1e-300) / allowed).item()

    if (ids := results.get("top_ids")) is not None:
        # Classes within rounding of each other may swap places, so compare their log-probabilities.
        assert torch.equal(ids == -1, wanted["top_ids"] == -1)
        assert ((ids.sort().values.diff() > 0) | (ids[..., 1:] == -1)).all()
        worth = again(reference.linear_token_stats, candidates=ids).candidate_logprobs
        results["top_ids"], wanted["top_ids"] = worth.to(results["lse"]), wanted["top_logprobs"]

    if "is_top1" in results:
        # A tie within rounding, as at a softcap, may go either way.
        best = again(reference.linear_token_stats, top_k=2).top_logprobs
        is_near_tie = (best[..., 0] - best[..., 1] < 1e-4) & (best[..., 0] < 0)
        assert ((results.pop("is_top1") == wanted["is_top1"]) | is_near_tie).all()
    if (want := wanted.get("candidate_logprobs")) is not None:
        assert torch.equal(results["candidate_logprobs"].isneginf(), want.isneginf())
        for each in results, wanted:
            each["candidate_logprobs"] = each["candidate_logprobs"].masked_fill(want.isneginf(), 0)

    errors, few = {}, hidden[..., 0].isfinite().sum() < 32  # only valid tokens are finite
    for name, value in results.items():
        assert value.dtype == (FP64 if case.dtype == FP64 else FP32)
        size = wanted[name]
        if case.teacher:
            allowed = _size_in_distillation(case, name, wanted, again, few)
            errors[name] = share(value, size, allowed, 1)
            continue
        if "token_weight" in options and few:  # whose signs make the terms cancel
            size = again(reference.linear_cross_entropy, token_weight=options["token_weight"].abs())
        if name == "loss" and case.objective:  # likewise
            size, _ = again(reference.linear_token_loss, *objective_of(case, case.stats, size=True))
        size = size.norm()
        if name not in ("loss", "logprob") and few:
            size = max(size, wanted["lse"].norm())  # each is a difference from it
        size = size + value.numel() ** 0.5 * 1e-15 / VALUE_ERROR[case.dtype]  # float64's own error
        errors[name] = share(value, wanted[name], size, VALUE_ERROR[case.dtype])
    for name, value in gradients.items():
        allowed = GRADIENT_ERROR[case.dtype]
        if name == "weight" and "weight_grad_buffer" in options:
            allowed = max(allowed, GRADIENT_ERROR[FP32])
        errors[f"{name} gradient"] = share(value, *wanted_gradients[name], allowed)
    return errors


def _size_in_distillation(case, name, wanted, again, few):
    """Return the error that a result may have, in the 2-norm."""
    size = wanted[name]
    if name == "loss" and "token_weight" in case.options:  # whose signs make the terms cancel
        weights = inputs_of(case)[-1]["token_weight"].abs()
        size = again(reference.linear_distillation_loss, token_weight=weights).loss
    allowed = VALUE_ERROR[case.dtype] * size.norm()
    if name != "cross_entropy":  # A rounding r of the logits moves a divergence d by r * sqrt(d).
        largest = (
            case.spread * case.options.get("logit_scale", 1) / case.options.get("temperature", 1)
        )
        if few:  # One token's rounding then decides, and its top logits lie four spreads out.
            largest *= 4
        allowed += VALUE_ERROR[case.dtype] / 60 * max(largest, 3) * size.abs().sqrt().norm()
    return allowed + 1e-15


def check_case(case, group=None):
    errors = errors_of(case, group)
    assert all(share <= 1 for share in errors.values()), errors
