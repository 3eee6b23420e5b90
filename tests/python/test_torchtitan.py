"""kloss.frameworks.torchtitan against torchtitan itself. .ci/frameworks installs that."""

import copy

import pytest
import torch
from launch import run_ranks
from oracle import DEVICES, labels_for, leaf

torchtitan = pytest.importorskip("torchtitan")
from kloss.frameworks.torchtitan import FusedLoss  # noqa: E402
from torchtitan.components import loss as losses  # noqa: E402
from torchtitan.models.common.linear import Linear  # noqa: E402


def results(config, head, hidden, labels, counts):
    wrapper = config.build()
    wrapper.set_lm_head(head)
    inputs = [
        each.detach().requires_grad_()
        for each in (hidden if isinstance(hidden, tuple) else [hidden])
    ]
    loss, metrics = wrapper(
        tuple(inputs) if isinstance(hidden, tuple) else inputs[0], labels, counts
    )
    loss.backward()
    return loss, metrics, [each.grad for each in (*inputs, *head.parameters())]


def assert_as_titans(head, *given, wrap=lambda head: head, **options):
    expected = results(
        losses.ChunkedLossWrapper.Config(**options), wrap(copy.deepcopy(head)), *given
    )
    actual = results(FusedLoss.Config(**options), wrap(head), *given)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


def head_for(device, kind=Linear, width=50, **options):
    head = kind.Config(in_features=8, out_features=width, **options).build().to(device)
    torch.nn.init.normal_(head.weight, std=0.5)
    return head


def inputs_for(device):
    return (
        leaf(16, 8, device=device),
        labels_for((16,), 50, device),
        torch.tensor(29, device=device),
    )


@pytest.mark.parametrize("bias", [False, True])
def test_a_plain_head(device, bias):
    assert_as_titans(head_for(device, bias=bias), *inputs_for(device))


@pytest.mark.parametrize("cap", [None, 3.0])
def test_a_head_with_a_transform(device, cap):
    from torchtitan.models.muse_glimmer.model import SoftCappedLinear

    head = head_for(device, SoftCappedLinear, output_multiplier=0.5, output_soft_cap_temp=cap)
    assert_as_titans(head, *inputs_for(device))


@pytest.mark.parametrize("cap", [None, 3.0])
def test_validation(device, evaluation, cap):
    from torchtitan.models.muse_glimmer.model import SoftCappedLinear

    head = head_for(device, SoftCappedLinear, output_multiplier=0.5, output_soft_cap_temp=cap)
    hidden, labels, counts = inputs_for(device)
    found = []
    for config in (FusedLoss.Config(), losses.ChunkedLossWrapper.Config()):
        wrapper = config.build()
        wrapper.set_lm_head(head)
        with evaluation():
            found.append(wrapper(hidden.clone(), labels, counts))
    torch.testing.assert_close(*found)


def test_a_head_that_promises_a_float32_gradient(device):
    from torchtitan.models.common import HiMidLoLinear

    head, (hidden, *rest) = head_for(device, HiMidLoLinear), inputs_for(device)
    assert_as_titans(head, hidden, *rest)
    with pytest.raises(TypeError, match="the float32 gradient that it promises"):
        results(FusedLoss.Config(), head.bfloat16(), hidden.bfloat16(), *rest)


def test_multi_token_prediction(device):
    from torchtitan.models.deepseek_v3.mtp import MTPLoss

    hidden, labels, counts = zip(inputs_for(device), inputs_for(device), strict=True)
    assert_as_titans(
        head_for(device), hidden, labels, torch.stack(counts), loss_fn=MTPLoss.Config()
    )


def test_refusals(monkeypatch):
    class Other(Linear):
        def _linear(self, input, weight, bias):
            return input

    with pytest.raises(TypeError, match="cannot reproduce the _linear of this Other"):
        FusedLoss.Config().build().set_lm_head(Other(Linear.Config(in_features=2, out_features=2)))
    with pytest.raises(TypeError, match="not a MSELoss"):
        FusedLoss.Config(loss_fn=losses.MSELoss.Config()).build()
    monkeypatch.setattr(losses, "cross_entropy_loss", lambda pred: pred)
    with pytest.raises(RuntimeError, match=f"does not know torchtitan {torchtitan.__version__}"):
        FusedLoss.Config().build()


@pytest.mark.parametrize("backend", ["gloo"] + ["nccl"] * ("cuda" in DEVICES))
def test_fsdp_and_tensor_parallelism(tmp_path, backend):
    run_ranks("test_torchtitan.py", backend, 3, tmp_path / "store")


if __name__ == "__main__":
    import torch.distributed as dist
    from launch import ranks
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torchtitan.distributed.spmd_types import set_current_spmd_mesh

    with ranks() as device:
        rank = dist.get_rank()
        hidden, labels, counts = inputs_for(device)
        mesh = init_device_mesh(device, (3,))
        own = (hidden + rank, labels, counts)
        assert_as_titans(head_for(device), *own, wrap=lambda head: fully_shard(head, mesh=mesh))

        mesh = init_device_mesh(device, (1, 1, 3), mesh_dim_names=("dp", "cp", "tp"))
        torch.manual_seed(rank)
        with set_current_spmd_mesh(mesh):
            config = losses.CrossEntropyLoss.Config(global_vocab_size=50)
            head = head_for(device, width=[17, 17, 16][rank])
            assert_as_titans(head, hidden, labels, counts, loss_fn=config)
