"""Losses as their papers write them, a sequence at a time on transformers' whole logits. No code is the trainer's."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import torch
import transformers

from megatron_rl.candidates import Candidates
from megatron_rl.records import TeacherPrompt
from support import formulas, models

TEMPERATURE = 0.8
TOP_K = 5
SETS = {0: "", 1: "b", 2: "b"}
"""By the group."""
WITHOUT_MASK = 4
WITHOUT_HINT = 3
"""The samples that lack what the others have."""


def users_loss(logprobs, entropy, old_logprobs, rollout_logprobs, advantages, sequence_ids, step, beta):
    """As a user might write it, with gradients through a sequence's mean and its largest entropy."""
    losses = torch.zeros_like(logprobs)
    for sequence in sequence_ids.unique():
        own = sequence_ids == sequence
        losses[own] = (logprobs - old_logprobs)[own].mean().exp() + beta * entropy[own].max() * logprobs[own]
    advantages *= step
    return {"loss": losses * (1 - advantages) + rollout_logprobs * logprobs / 10, "mine": rollout_logprobs}


def users_distillation(logprobs, teacher_logprobs, reference_logprobs):
    return (logprobs - teacher_logprobs) ** 2 + (logprobs - reference_logprobs).abs()


def _users(s):
    return ((s.logp - s.old).mean().exp() + 0.3 * s.entropy.max() * s.logp) * (1 - 3 * s.a) + s.engine * s.logp / 10


def _ppo(s, a=None, old=None):
    a, ratio = s.a if a is None else a, (s.logp - (s.old if old is None else old)).exp()
    surrogate = torch.min(a * ratio, a * ratio.clamp(0.8, 1.2))
    return -torch.where(a < 0, torch.max(surrogate, 3 * a), surrogate)


def _dppo(s, divergence, delta, old=None, cap=1e4):
    p, o = s.logp.detach().exp().double(), (s.old if old is None else old).exp().double()
    stays = (divergence(p, o) <= delta) | ((p - o) * s.a <= 0)
    s.masked.append(~stays & (s.a != 0))
    return -s.a * (p / o).clamp(max=cap).float() * s.logp * stays


def _tv(p, o):
    return (p - o).abs()


def _binary_kl(p, o):
    return torch.distributions.kl_divergence(*map(torch.distributions.Bernoulli, (o, p)))


def _sapo(s):
    tau = torch.tensor([0.7 if a > 0 else 1.05 for a in s.a])
    return -s.a * 4 / tau * torch.sigmoid(tau * ((s.logp - s.old).exp() - 1))


def _gmpo(s):
    sign, log_ratio = s.a.sign(), s.logp - s.old
    s.masked.append(sign * log_ratio > 0.4)
    return -s.a * (sign * (sign * log_ratio).clamp(max=0.4)).mean().exp()


def _off_policy(s):
    s.masked.append((s.a < 0) & ((s.old - s.logp).mean() > 0.1))
    return _ppo(s) * ~s.masked[-1]


def _top_entropy(s):
    s.masked.append(s.old_entropy < s.least_entropy)
    return _ppo(s) * ~s.masked[-1]


def _top_k(s):
    q, ids = s.teacher_all.topk(TOP_K)
    shared = ids < models.VOCAB
    terms = q.exp() * (q - s.all.gather(1, ids * shared)) * shared
    q_rest = 1 - (q.exp() * shared).sum(1)
    p_rest = 1 - (s.all.gather(1, ids * shared).exp() * shared).sum(1)
    return terms.sum(1) + q_rest * (q_rest / p_rest).log()


def _k3(s):
    return ((s.reference - s.unmasked).exp() - (s.reference - s.unmasked) - 1).clamp(max=10)


def _centered(s, f):
    losses = []
    for q_all, logp_all, logp, logq, a in zip(s.engine_all.exp(), s.kept_all, s.logp, s.engine, s.a, strict=True):
        top = [v for v in q_all.topk(TOP_K).indices.tolist() if q_all[v] > 0]
        q, p = q_all[top].double(), logp_all[top].detach().exp().double()
        # If the top tokens are the whole mask, alpha has no effect on the gradient.
        rho = (1 - q.sum()).clamp(min=1e-12) / (1 - p.sum()).clamp(min=1e-5)
        c = q * f(p / q) - rho * f(1 / rho) * p
        losses.append(-a * (f((logp - logq).detach().exp()) * logp - (c.float() * logp_all[top]).sum()))
    return torch.stack(losses)


@dataclasses.dataclass(frozen=True)
class Case:
    algorithm: dict
    formula: object
    has_moved: bool = True
    """The weights are no longer the old policy's."""
    per_token: bool = False
    has_advantage: bool = True
    has_masks: bool = False
    self_teacher: str | None = None
    """The weights that read the hints. The policy has moved before such a case's step begins."""
    has_exact_value: bool = True
    """Whether the formula has the loss's value, and not only its gradient."""


USERS = {"loss": "support.objectives:users_loss", "options": {"beta": 0.3}}
TV = {"preset": "dppo", "clip_low": 0.003, "clip_high": 0.003}
CENTERED = {"correction": "score_centering", "centering_top_k": TOP_K}
CASES = {
    "a user's": Case(USERS, _users),
    "a user's, by sequence": Case(USERS | {"aggregation": "seq-mean-token-mean"}, _users, per_token=True),
    "a user's, wrapped": Case(
        USERS | {"kl_coef": 0.5, "entropy_coef": 0.2, "teacher_coef": 2, "teacher_top_k": TOP_K},
        lambda s: _users(s) + 0.5 * _k3(s) - 0.2 * s.entropy + 2 * _top_k(s),
    ),
    "a user's, with frozen models": Case(
        {"loss": "support.objectives:users_distillation"},
        lambda s: (s.logp - s.teacher) ** 2 + (s.logp - s.reference).abs(),
    ),
    "clip, per token": Case({}, _ppo, per_token=True),
    "dppo_tv": Case(TV | {"options": {"max_ratio": 1.3}}, lambda s: _dppo(s, _tv, 0.003, cap=1.3)),
    "dppo_tv, engine": Case(TV | {"old_policy": "rollout"}, lambda s: _dppo(s, _tv, 0.003, s.engine)),
    "dppo_kl": Case(
        {"loss": "dppo_kl", "clip_low": 5e-4, "clip_high": 5e-4}, lambda s: _dppo(s, _binary_kl, 5e-4), per_token=True
    ),
    "sapo": Case({"preset": "sapo", "options": {"tau_pos": 0.7}}, _sapo),
    "gmpo": Case({"preset": "gmpo"}, _gmpo),
    "gmpo, first update": Case({"preset": "gmpo"}, lambda s: -s.a * (s.logp - s.old).mean().exp(), has_moved=False),
    "off-policy mask": Case({"off_policy_threshold": 0.1}, _off_policy),
    "entropy mask": Case({"top_entropy_quantile": 0.2}, _top_entropy),
    "distill": Case(
        {"preset": "distill"}, lambda s: (s.logp - s.teacher).detach() * s.logp, has_moved=False, has_advantage=False
    ),
    "rewards and a teacher": Case({"teacher_coef": 0.5}, lambda s: _ppo(s, s.a - 0.5 * (s.old - s.teacher))),
    "top-k": Case({"preset": "distill", "teacher_top_k": TOP_K}, _top_k, has_advantage=False),
    "sampling masks": Case(
        {"correction": "truncate", "entropy_coef": 0.2, "kl_coef": 0.5},
        lambda s: _ppo(s) * (s.old - s.engine).exp().clamp(max=2) - 0.2 * s.entropy + 0.5 * _k3(s),
        has_masks=True,
    ),
    "sampling masks, a user's, wrapped": Case(
        USERS | {"teacher_coef": 2, "teacher_top_k": TOP_K}, lambda s: _users(s) + 2 * _top_k(s), has_masks=True
    ),
    "sampling masks, entropy mask": Case({"top_entropy_quantile": 0.2}, _top_entropy, has_masks=True),
    "score centering": Case(CENTERED, lambda s: _centered(s, lambda r: r.clamp(max=2)), per_token=True),
    "score centering, unweighted": Case(
        CENTERED | {"centering_weight": "none"}, lambda s: _centered(s, torch.ones_like), has_moved=False
    ),
    "score centering, with everything": Case(
        CENTERED | {"centering_weight": "mask", "correction_low": 0.3, "teacher_coef": 2, "teacher_top_k": TOP_K},
        lambda s: _centered(s, lambda r: r * (r >= 0.3) * (r <= 2)) + 2 * _top_k(s),
        has_masks=True,
        has_exact_value=False,
    ),
}
SELF_TAUGHT = {
    "self, current": Case(
        {"teacher_coef": 0.5},
        lambda s: _ppo(s, s.a - 0.5 * (s.old - s.teacher)),
        has_moved=False,
        has_masks=True,
        self_teacher="moved",
    ),
    "self, frozen": Case(
        {"preset": "distill", "teacher_top_k": TOP_K},
        _top_k,
        has_moved=False,
        has_advantage=False,
        self_teacher="policy",
    ),
}
ALL_CASES = CASES | SELF_TAUGHT


def write_models(folder, model_folder):
    """The policy before and after it has moved; a deeper teacher with a padded table; one with experts; a reference."""
    moved = formulas.load(model_folder("text"))
    torch.manual_seed(2)
    sizes = models.SIZES | {"hidden_size": 64, "num_hidden_layers": 5, "vocab_size": models.VOCAB + 9}
    teacher = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, tie_word_embeddings=True))
    for name, model, noise in (("moved", moved, 0.01), ("teacher", teacher, 0.15)):
        for parameter in model.parameters():
            parameter.data += noise * torch.randn_like(parameter)
        transformers.AutoTokenizer.from_pretrained(model_folder("text")).save_pretrained(folder / name)
        model.save_pretrained(folder / name)
    others = {"policy": "text", "teacher_b": "moe_text", "reference": "llama"}
    return {name: folder / name for name in ("moved", "teacher")} | {k: model_folder(v) for k, v in others.items()}


def samples(case, engine):
    """One has no advantage, and so is skipped wherever that changes nothing."""
    random, result = np.random.default_rng(0), []
    for index, sample in enumerate(models.awkward_samples()):
        trajectory = sample.trajectory
        trajectory.logprobs = np.zeros(len(trajectory.token_ids), np.float32)
        engine_all, trajectory.logprobs[trajectory.loss_mask] = _engine(case, engine, index)
        trajectory.candidates = _candidates(case, engine_all, index).spread(trajectory.loss_mask)
        if case.self_teacher and index != WITHOUT_HINT:
            trajectory.teacher_prompt = TeacherPrompt(token_ids=_hint(index), replaces=trajectory.prompt_tokens)
        advantage = random.normal(size=trajectory.sampled_tokens) if case.per_token else sample.advantage
        advantage = advantage * (case.has_advantage and index != 2)
        result.append(dataclasses.replace(sample, advantage=advantage, data_set=SETS[sample.group]))
    return result


def _hint(index):
    """They are shorter and longer than the prompts, in another order, and two are the same."""
    return np.random.default_rng(index % 5).integers(models.VOCAB, size=90 - 20 * (index % 5), dtype=np.int32)


def _under_mask(case, every, engine, index):
    """A distribution over the tokens that were kept, with the sampled tokens' column."""
    trajectory = models.awkward_samples()[index].trajectory
    if case.has_masks and index != WITHOUT_MASK:
        every = every.masked_fill(~engine[index]["kept"], -torch.inf).log_softmax(-1)
    return every, every.gather(1, torch.tensor(trajectory.token_ids[trajectory.loss_mask, None]).long())[:, 0]


def _engine(case, engine, index):
    if case.has_masks or case.algorithm.get("correction") == "score_centering":
        return _under_mask(case, engine[index]["all"], engine, index)
    return engine[index]["all"], engine[index]["sampled"]


def _candidates(case, engine_all, index):
    arrays = {}
    if case.has_masks and index != WITHOUT_MASK:
        rows, ids = np.nonzero(engine_all.isfinite().numpy())
        arrays |= {"mask_sizes": np.bincount(rows).astype(np.int32), "mask_ids": ids.astype(np.int32)}
    if case.algorithm.get("correction") == "score_centering":
        # One more than the loss reads.
        logprobs, ids = engine_all.topk(TOP_K + 1)
        arrays["top_ids"] = ids.where(logprobs.isfinite(), -1).int().numpy()
        arrays["top_logprobs"] = logprobs.nan_to_num(neginf=0).numpy()
    return Candidates(**arrays)


def _made_up_engine(scored):
    """For each sample, an engine that is off. Its masks have 1 to 13 tokens: the likeliest, and the sampled one."""
    torch.manual_seed(0)
    engine = [{"sampled": (logp.detach() + 0.3 * torch.randn_like(logp)).clamp(max=0)} for _, logp in scored]
    for own, (every, _), sample in zip(engine, scored, models.awkward_samples(), strict=True):
        own["all"] = (every.detach() + 0.7 * torch.randn_like(every)).log_softmax(-1)
        own["kept"] = own["all"].argsort(descending=True).argsort() < torch.randint(13, (len(every), 1))
        own["kept"][range(len(every)), sample.trajectory.token_ids[sample.trajectory.loss_mask].tolist()] = True
    return engine


def distributions(model, hinted=False):
    """`[sampled tokens, vocabulary]` for each sample, with the sampled tokens' column."""
    for index, sample in enumerate(models.awkward_samples()):
        ids, mask = sample.trajectory.token_ids.tolist(), sample.trajectory.loss_mask.tolist()
        if hinted and index != WITHOUT_HINT:
            start, hint = mask.index(True), _hint(index).tolist()
            ids, mask = hint + ids[start:], [False] * len(hint) + mask[start:]
        ids, mask = torch.tensor(ids), torch.tensor(mask[1:])
        every = (model(ids[None], use_cache=False).logits[0, :-1] / TEMPERATURE).log_softmax(-1)[mask]
        yield every, every.gather(1, ids[1:][mask, None])[:, 0]


def expected(folders, aggregation_of):
    """The engine's log-probs; and for each case its gradients, its loss and its KL to the teacher."""
    loaded = {name: formulas.load(folder) for name, folder in folders.items()}
    scored = {name: list(distributions(model)) for name, model in loaded.items()}
    hinted = {name: list(distributions(loaded[name], hinted=True)) for name in ("policy", "moved")}
    engine = _made_up_engine(scored["policy"])
    old_entropies = [-(every.exp() * every).sum(-1).detach() for every, _ in scored["policy"]]
    least_entropy, results = torch.cat(old_entropies).quantile(0.8), {}
    assert (torch.cat(old_entropies) - least_entropy).abs().min() > 1e-5
    for name, case in ALL_CASES.items():
        old = "moved" if case.self_teacher else "policy"
        current, losses, masked, kl = "moved" if case.has_moved else old, [], [], []
        for i, sample in enumerate(samples(case, engine)):
            (every, logp), teacher = scored[current][i], scored["teacher_b" if sample.data_set else "teacher"][i]
            if case.self_teacher and not sample.data_set:
                teacher = hinted[case.self_teacher][i]
            s = SimpleNamespace(all=every, unmasked=logp, entropy=-(every.exp() * every).sum(-1), masked=masked)
            s.kept_all, s.logp = _under_mask(case, every, engine, i)
            s.old = _under_mask(case, scored[old][i][0].detach(), engine, i)[1]
            s.reference = scored["reference"][i][1].detach()
            s.teacher_all, s.teacher = teacher[0].detach(), teacher[1].detach()
            s.engine_all, s.engine = _engine(case, engine, i)
            s.old_entropy, s.least_entropy = old_entropies[i], least_entropy
            s.a = torch.tensor(sample.advantage).float().expand_as(logp)
            losses.append(case.formula(s))
            kl.append((s.logp - s.teacher).detach())
        assert not masked or 0.03 < torch.cat(masked).float().mean() < 0.9, f"the mask of {name} tests nothing"
        loss, parameters = (
            formulas.aggregate(losses, aggregation_of(case), 50),
            dict(loaded[current].named_parameters()),
        )
        gradients = torch.autograd.grad(loss, list(parameters.values()), retain_graph=True)
        results[name] = dict(zip(parameters, gradients, strict=True)), loss.item(), torch.cat(kl).mean().item()
    return engine, results
