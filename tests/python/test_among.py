"""among: a softmax over a sampler's candidates."""

import kloss
import pytest
import torch
import torch.nn.functional as F
from oracle import DTYPES, assert_same_training, labels_for, leaf

SHAPE, WIDTH = (3, 4), 2001


def candidates(count, device):
    ids = torch.randint(-1, WIDTH, (*SHAPE, count), device=device)
    ids[0, :, 1:], ids[1, :, 0] = -1, ids[1, :, -1]
    return ids


def masked(logits, labels, ids):
    allowed = torch.zeros(*SHAPE, WIDTH + 1, dtype=torch.bool, device=ids.device)
    allowed.scatter_(-1, torch.cat([ids, labels.clamp(min=0)[..., None]], -1) + 1, True)
    return logits.view(*SHAPE, WIDTH).masked_fill(~allowed[..., 1:], -torch.inf).flatten(0, 1)


def log_probs(logits, labels, ids):
    losses = F.cross_entropy(masked(logits, labels, ids), labels.flatten(), reduction="none")
    return -losses.view(SHAPE)


CALLS = {
    "cross_entropy": lambda x, y, ids: -kloss.cross_entropy(x, y, among=ids, reduction="sum"),
    "token_terms": lambda x, y, ids: kloss.token_terms(x, y, among=ids).log_prob.sum(),
    "token_loss": lambda x, y, ids: (
        kloss.token_loss(x, y, lambda terms: terms.log_prob, among=ids, reduction="sum").loss
    ),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [7, kloss.MOST_AMONG])
@pytest.mark.parametrize("source", ["stored", "linear", "compiled"])
def test_matches_masked_logits(device, call, dtype, count, source):
    labels, ids = labels_for(SHAPE, WIDTH, device), candidates(count, device)
    shapes = [(*SHAPE, WIDTH)] if source == "stored" else [(*SHAPE, 16), (WIDTH, 16), (WIDTH,)]
    inputs = [leaf(*shape, device=device, dtype=dtype, spread=1) for shape in shapes]

    def ours(*given):
        return CALLS[call](given[0] if source == "stored" else kloss.Linear(*given), labels, ids)

    def theirs(*given):
        logits = given[0] if source == "stored" else F.linear(given[0].flatten(0, 1), *given[1:])
        return log_probs(logits, labels, ids).sum()

    if source == "compiled":
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same_training(inputs, ours, theirs, summed=None if source == "stored" else dtype)


def test_every_term_is_that_of_the_smaller_distribution(device):
    labels, ids = torch.randint(WIDTH, SHAPE, device=device), candidates(9, device)
    logits = torch.randn(*SHAPE, WIDTH, device=device)
    terms = kloss.token_terms(logits, labels, among=ids, temperature=0.5, softcap=4.0)
    u = masked(8 * torch.tanh(logits.double() / 4), labels, ids).view(*SHAPE, WIDTH)
    entropy = torch.special.entr(u.softmax(-1)).sum(-1)
    torch.testing.assert_close(terms.entropy, entropy.float())
    torch.testing.assert_close(terms.log_sum_exp, u.logsumexp(-1).float())
    assert torch.equal(terms.argmax, u.argmax(-1))


def test_keep_has_nothing_to_keep(device):
    hidden, weight = leaf(*SHAPE, 8, device=device), leaf(WIDTH, 8, device=device)
    labels, ids = labels_for(SHAPE, WIDTH, device), candidates(5, device)
    plain, kept = (
        torch.autograd.grad(CALLS["token_terms"](source, labels, ids), weight)
        for source in (kloss.Linear(hidden, weight), kloss.Linear(hidden, weight, keep=True))
    )
    assert torch.equal(*plain, *kept)


def test_mistakes_name_among(device):
    logits, labels = torch.zeros(2, 5, device=device), torch.zeros(2, dtype=int, device=device)
    with pytest.raises(ValueError, match=r"among has one element for each row"):
        kloss.token_terms(logits, labels, among=labels)
    with pytest.raises(ValueError, match="among has 4097 columns; it must have from 1 to 4096"):
        kloss.token_terms(logits, labels, among=labels[:, None].expand(2, 4097))
    with pytest.raises(ValueError, match="among holds -100 in row 0"):
        kloss.token_terms(logits, labels, among=labels[:, None] - 100)
        kloss.check()
