"""The oracle allows what docs/losses.md does, and no more."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from exact import exact_gradients


def test_the_magnitudes_are_those_of_the_formula():
    hidden, weight = oracle.double(oracle.leaf(3, 4)), oracle.double(oracle.leaf(5, 4))
    labels = torch.tensor([0, 4, 2])
    logits = F.linear(hidden, weight)
    loss = -2 * F.cross_entropy(logits, labels, reduction="sum")
    of_logits = 2 * (logits.softmax(-1) + F.one_hot(labels))
    expected = [of_logits, of_logits @ weight.abs(), of_logits.T @ hidden.abs()]
    for found, answer in zip(
        exact_gradients(loss, [logits, hidden, weight]), expected, strict=True
    ):
        torch.testing.assert_close(found.magnitude, answer)


def test_an_error_in_an_unlikely_column_is_seen():
    logits = oracle.double(torch.tensor([[0.0, 20.0, 1.0]]))
    (exact,) = exact_gradients(F.cross_entropy(logits, torch.tensor([2])), [logits])
    actual = exact.value.float()
    oracle.assert_gradient(actual, exact)
    actual[0, 0] *= 1.0001
    with pytest.raises(AssertionError):
        oracle.assert_gradient(actual, exact)
