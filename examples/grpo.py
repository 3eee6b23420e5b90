"""GRPO on a toy policy, which learns to choose even tokens. It fails unless it does."""

import sys

import kloss
import torch
from torch import Tensor

CLIP, PENALTY, BONUS = 0.2, 0.01, 0.001
PROMPTS, SAMPLES, HIDDEN, VOCABULARY = 16, 32, 16, 200


# docs: begin
def policy_loss(terms: kloss.TokenTerms, old: Tensor, reference: Tensor, gain: Tensor) -> Tensor:
    ratio = (terms.log_prob - old).exp()
    clipped = torch.min(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
    drift = reference - terms.log_prob
    return -clipped + PENALTY * (drift.exp() - drift - 1) - BONUS * terms.entropy


def grpo_loss(head: kloss.Linear, actions: Tensor, *per_token: Tensor) -> Tensor:
    """`per_token` are the old and the reference log-probabilities, and the advantages."""
    return kloss.token_loss(head, actions, policy_loss, *per_token).loss
    # docs: end


def main() -> None:
    torch.manual_seed(0)
    hidden = torch.randn(PROMPTS, 1, HIDDEN).expand(-1, SAMPLES, -1)
    first_weight = torch.randn(VOCABULARY, HIDDEN) / HIDDEN
    weight = first_weight.clone().requires_grad_()
    optimizer = torch.optim.Adam([weight], lr=0.02)
    for _ in range(40):
        with torch.no_grad():
            actions = torch.distributions.Categorical(logits=hidden @ weight.T).sample()
            old, reference = (
                kloss.token_terms(kloss.Linear(hidden, each), actions).log_prob
                for each in (weight, first_weight)
            )
        rewards = (actions % 2 == 0).float()
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        for _ in range(2):
            loss = grpo_loss(kloss.Linear(hidden, weight), actions, old, reference, advantages)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"{rewards.mean():.0%} of the last samples are even")
    sys.exit(bool(rewards.mean() < 0.9))


if __name__ == "__main__":
    main()
