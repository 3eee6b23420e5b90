"""kloss.frameworks.verl against verl itself. .ci/frameworks installs that."""

import pytest
import torch
from families import batch, tiny
from kloss.frameworks import verl as adapter
from launch import run_ranks
from oracle import DEVICES, leaf

verl = pytest.importorskip("verl")
from verl.models.transformers import dense_common  # noqa: E402
from verl.utils.experimental.torch_functional import FusedLinearForPPO  # noqa: E402
from verl.utils.kernel import linear_cross_entropy as kernel  # noqa: E402


@pytest.fixture(autouse=True)
def unpatched():
    yield
    adapter.unpatch()


def with_gradients(outputs, inputs):
    torch.manual_seed(1)
    total = sum(
        (each * torch.randn(each.numel()).to(each.device).view(each.shape)).sum()
        for each in outputs
    )
    return [each.flatten() for each in outputs], torch.autograd.grad(total, inputs)


@pytest.mark.parametrize("keep", [False, True])
def test_both_seams(device, keep):
    inputs = [leaf(2, 5, 128, device=device, spread=0.5), leaf(256, 128, device=device, spread=0.5)]
    labels = torch.randint(256, (2, 5), device=device)

    def results():
        return with_gradients(FusedLinearForPPO()(*inputs, labels, 1.5), inputs)

    def of_kernel(reduction):
        return with_gradients(kernel.linear_cross_entropy(*inputs, labels, 1.5, reduction), inputs)

    expected = results()
    if device == "cuda":
        # verl's own kernel needs a GPU, where it multiplies in TF32.
        torch.testing.assert_close(of_kernel("none"), expected, rtol=1e-2, atol=1e-2)
    adapter.patch(keep=keep)
    assert "KlossCall" in FusedLinearForPPO()(*inputs, labels)[0].grad_fn.name()
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(of_kernel("none"), expected, rtol=1e-4, atol=1e-5)
    for name in ("sum", "mean"):
        torch.testing.assert_close(of_kernel(name)[0][0][0], getattr(expected[0][0], name)())
    adapter.unpatch()
    assert kernel.linear_cross_entropy.__self__ is kernel.LinearCrossEntropy


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_model_as_verl_wraps_it(device, backend):
    model, tokens = tiny("llama").to(device), batch(device)["input_ids"]

    def results(backend):
        forward = getattr(dense_common, f"forward_with_{backend}_backend")
        found = forward(model, input_ids=tokens, temperature=0.75, return_dict=True)
        return with_gradients((found.log_probs, found.entropy), list(model.parameters()))

    expected = results("torch")
    adapter.patch()
    torch.testing.assert_close(results(backend), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("keep", [False, True])
def test_both_seams_without_gradients(device, evaluation, keep):
    inputs = [leaf(10, 128, device=device, spread=0.5), leaf(256, 128, device=device, spread=0.5)]
    labels = torch.randint(256, (10,), device=device)
    expected = FusedLinearForPPO()(*inputs, labels, 1.5)
    adapter.patch(keep=keep)
    for seam in (FusedLinearForPPO(), kernel.linear_cross_entropy):
        with evaluation():
            torch.testing.assert_close(seam(*inputs, labels, 1.5), expected, rtol=1e-4, atol=1e-5)


def test_an_unknown_seam_is_refused_with_the_version(monkeypatch):
    monkeypatch.setattr(FusedLinearForPPO, "forward", lambda self, hidden_states: None)
    with pytest.raises(RuntimeError, match=f"does not know verl {verl.__version__}"):
        adapter.patch()


@pytest.mark.parametrize("backend", ["gloo"] + ["nccl"] * ("cuda" in DEVICES))
def test_shards(tmp_path, backend):
    run_ranks("test_verl.py", backend, 2, tmp_path / "store")


if __name__ == "__main__":
    import torch.distributed as dist
    from launch import ranks

    with ranks() as device:
        hidden, weight = leaf(6, 8, device=device), leaf(20, 8, device=device, spread=0.5)
        labels = torch.randint(20, (6,), device=device)
        outputs, gradients = with_gradients(
            FusedLinearForPPO()(hidden, weight, labels), [hidden, weight]
        )
        adapter.patch()
        part = weight.chunk(2)[dist.get_rank()]
        found = kernel.linear_cross_entropy(hidden, part, labels, 1.0, "none", dist.group.WORLD)
        actual = with_gradients(found, [hidden, weight])
        for partial in actual[1]:
            dist.all_reduce(partial)
        torch.testing.assert_close(actual, (outputs, gradients), rtol=1e-4, atol=1e-5)
