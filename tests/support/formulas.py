"""GRPO written out a sequence at a time, on transformers and torch's AdamW. It shares no code with the trainer."""

import statistics

import numpy as np
import torch
import transformers


def advantages(rows, kind):
    result = []
    for row in rows:
        rewards = [other["reward"] for other in rows if other["group"] == row["group"]]
        if len(rewards) == 1:
            result.append(0.0)
        elif kind == "rloo":
            result.append(row["reward"] - (sum(rewards) - row["reward"]) / (len(rewards) - 1))
        else:
            scale = statistics.stdev(rewards) + 1e-6 if kind == "grpo" else 1
            result.append((row["reward"] - statistics.mean(rewards)) / scale)
    return result


def sequence_loss(c, advantage, logp, entropy, old, reference, engine):
    """Of each token of one sequence."""
    log_ratio = (logp - old).mean().expand_as(logp) if c.loss == "gspo" else logp - old
    ratio = log_ratio.clamp(-20, 20).exp()
    clipped = ratio.clamp(1 - c.clip_low, 1 + c.clip_high)
    if c.loss == "cispo":
        loss = -clipped.detach() * advantage * logp
    else:
        loss = torch.max(-advantage * ratio, -advantage * clipped)
        if advantage < 0 and c.dual_clip:
            loss = loss.clamp(max=-advantage * c.dual_clip)
    if c.correction != "none":
        weight = ((old - engine).sum() if c.correction_level == "sequence" else old - engine).exp()
        inside = (weight >= (c.correction_low or 1 / c.correction_high)) & (weight <= c.correction_high)
        loss = loss * (weight.clamp(max=c.correction_high) if c.correction == "truncate" else weight * inside)
    d = (reference - logp).clamp(-20, 20)
    # The score-function estimator of the reverse KL's gradient, with k1's value.
    k1 = (logp - reference).detach() * (logp - logp.detach()).exp()
    kl = {"k1": k1, "k2": (logp - reference) ** 2 / 2}.get(c.kl_estimator, (d.exp() - d - 1).clamp(-10, 10))
    return loss + c.kl_coef * kl - c.entropy_coef * entropy


def aggregate(losses, mode, constant):
    if mode == "token-mean":
        return torch.cat(losses).mean()
    if mode == "seq-mean-token-mean":
        return torch.stack([loss.mean() for loss in losses]).mean()
    return torch.stack([loss.sum() for loss in losses]).mean() / (constant if mode.endswith("norm") else 1)


def score(model, row, temperature=1.0):
    ids, mask = torch.tensor(row["token_ids"]), torch.tensor(row["loss_mask"][1:]).bool()
    every = (model(ids[None], use_cache=False).logits[0, :-1] / temperature).log_softmax(-1)
    return every.gather(1, ids[1:, None])[mask, 0], -(every.exp() * every).sum(-1)[mask]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def train(folder, rows, config, rates, mini_batches):
    """`rates` has each step's learning rate, and `mini_batches` each update's rows. Returns metrics and weights."""
    model, c, o, temperature = load(folder), config.algorithm, config.optimizer, config.rollout.temperature
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": o.weight_decay * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=o.betas, eps=o.eps)
    snapshot = torch.no_grad()(lambda: [score(model, row, temperature)[0] for row in rows])
    engine = [torch.tensor([x for x, m in zip(r.get("logprobs", ()), r["loss_mask"], strict=False) if m]) for r in rows]
    reference, advantage, metrics = snapshot(), advantages(rows, c.advantage), []
    for rate in rates:
        old, own = snapshot(), []
        for members in mini_batches:
            losses = [
                sequence_loss(c, advantage[i], *score(model, rows[i], temperature), old[i], reference[i], engine[i])
                for i in members
            ]
            loss = aggregate(losses, c.aggregation, c.norm_length or config.rollout.max_new_tokens)
            optimizer.zero_grad()
            loss.backward()
            own.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), o.clip_grad or 1e30).item()))
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
        metrics.append(dict(zip(("loss", "grad_norm"), map(statistics.mean, zip(*own, strict=True)), strict=True)))
    return metrics, model.state_dict()


def gae(rewards, values, gamma, lam):
    """One token at a time, from the last. Nothing follows that."""
    advantages, later_advantage, later_value = np.zeros(len(rewards)), 0.0, 0.0
    for t in reversed(range(len(rewards))):
        delta = rewards[t] + gamma * later_value - values[t]
        advantages[t] = later_advantage = delta + gamma * lam * later_advantage
        later_value = values[t]
    return advantages
