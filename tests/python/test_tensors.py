"""Any tensor gives the right result, or an error that names the cause."""

import kloss
import oracle
import pytest
import torch
import torch.nn.functional as F
from exact import exact_gradients
from kloss.compat import fast_llm
from oracle import assert_gradient, assert_loss, assert_same_training, double, labels_for, leaf
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor


class Tagged(torch.Tensor):
    pass


def call(device):
    """A call with a tensor in every role."""
    shapes = {"hidden": (6, 8), "weight": (20, 8), "bias": (20,), "teacher": (6, 20)}
    tensors = {name: leaf(*shape, device=device, spread=1) for name, shape in shapes.items()}
    tensors["teacher"] = tensors["teacher"].detach()
    tensors["labels"] = labels_for((6,), 20, device)
    tensors["mask"] = torch.tensor([1, 1, 0, 1, 1, 1], dtype=torch.int8, device=device)
    for name, shape in {"row_weights": (6,), "class_weights": (20,), "divisor": ()}.items():
        tensors[name] = torch.rand(shape, device=device, dtype=torch.float64) + 0.5
    return tensors


ROLES = list(call("cpu"))


def loss_of(hidden, weight, bias, teacher, labels, **options):
    layer = kloss.Linear(hidden, weight, bias)
    return kloss.objective(layer, labels, teacher, "jsd", rows=["entropy"], **options).loss


def after_one(tensor):
    """The same values, from the second element of a storage."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


FORMS = {
    "collective": lambda x: AsyncCollectiveTensor(after_one(x.detach())),
    "subclass": lambda x: x.as_subclass(Tagged),
    "negated": lambda x: (-x)._neg_view(),
    "strided": lambda x: torch.stack([x, x], -1)[..., 1],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("role", ROLES)
def test_any_form_in_any_role(device, form, role):
    tensors = call(device)
    other = tensors["weight" if role == "hidden" else "hidden"]
    expected, actual = loss_of(**tensors), loss_of(**tensors | {role: FORMS[form](tensors[role])})
    assert actual == expected
    assert torch.equal(*(torch.autograd.grad(each, other)[0] for each in (actual, expected)))


@pytest.mark.parametrize("inplace", [False, True])
def test_a_wrapper_subclass_sees_forward_and_backward(device, inplace):
    parts, labels = [leaf(4, 9, device=device) for _ in range(2)], labels_for((4,), 9, device)
    both = TwoTensor(*(part.detach() for part in parts)).requires_grad_()
    loss = kloss.cross_entropy(both, labels, inplace=inplace)
    loss.backward()
    for part, value, gradient in zip(
        parts, (loss.a, loss.b), (both.grad.a, both.grad.b), strict=True
    ):
        exact = double(part)
        expected = F.cross_entropy(exact, labels)
        assert_loss(value, expected)
        assert_gradient(gradient, *exact_gradients(expected, [exact]))


def test_a_drop_in_without_autograd_takes_a_subclass(device):
    x, labels = leaf(4, 9, device=device).detach(), labels_for((4,), 9, device)
    actual, expected = (
        fast_llm.triton_entropy_loss_forward_backward(each, labels, None, None, 0.5)
        for each in (AsyncCollectiveTensor(x), x)
    )
    torch.testing.assert_close(actual, expected)


def test_a_tensor_of_zeros_without_memory():
    loss = kloss.cross_entropy(torch._efficientzerotensor(2, 5), torch.tensor([1, 2]))
    assert loss == pytest.approx(1.609438)


@pytest.mark.parametrize("fake", [False, True])
def test_tensors_without_values_give_shapes(fake):
    with FakeTensorMode() if fake else torch.device("meta"):
        hidden, weight = (torch.empty(*n, 8, requires_grad=True) for n in [(2, 3), (20,)])
        labels = torch.empty(2, 3, dtype=torch.int64)
        terms = kloss.token_terms(kloss.Linear(hidden, weight, keep=True), labels)
        loss = kloss.cross_entropy(kloss.Linear(hidden, weight), labels)
        (terms.entropy.sum() + loss).backward()
    assert loss.shape == () and terms.argmax.shape == (2, 3) and terms.argmax.dtype == torch.int64
    assert hidden.grad.shape == hidden.shape and weight.grad.shape == weight.shape


@pytest.mark.parametrize("size", [0, 4])
@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("role", ROLES)
def test_a_storage_that_is_too_short_is_named(device, role, when, size):
    tensors = call(device)
    tensors[role] = after_one(tensors[role])
    loss = loss_of(**tensors)
    tensors[role].untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match=rf"{role} needs \d+ bytes, but its storage has {size}"):
        loss_of(**tensors) if when == "forward" else loss.backward()


def test_a_freed_weight_grad_is_named(device):
    tensors = call(device)
    layer = kloss.Linear(*list(tensors.values())[:3], weight_grad=torch.zeros(20, 8, device=device))
    loss = kloss.cross_entropy(layer, tensors["labels"])
    layer.weight_grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="weight_grad needs 640 bytes"):
        loss.backward()


@pytest.mark.parametrize("role", ROLES[1:])
@pytest.mark.parametrize("change", ["swapped", "inference"])
def test_backward_sees_the_values_of_forward(device, role, change):
    tensors = call(device)
    (expected,) = torch.autograd.grad(loss_of(**tensors), tensors["hidden"])
    with torch.inference_mode(change == "inference"):
        given = tensors[role].detach().clone()
    loss = loss_of(**tensors | {role: given})
    if change == "swapped":
        given.data = given.new_empty(0)
    else:
        with torch.inference_mode():
            given.zero_()
    assert torch.equal(torch.autograd.grad(loss, tensors["hidden"])[0], expected)


@pytest.mark.parametrize("name", ["uint8", "int8", "int16", "uint16", "int32", "uint32", "uint64"])
def test_labels_of_any_integer_type(device, name):
    labels = torch.tensor([0, 100, 127, 7], device=device)
    assert_same_training(
        [leaf(4, 128, device=device)],
        lambda x: kloss.cross_entropy(x, labels.to(getattr(torch, name)), ignore_index=7),
        lambda x: F.cross_entropy(x, labels, ignore_index=7),
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_tensor_in_two_roles(device, reduction):
    labels = torch.arange(8, device=device)
    options = {"reduction": reduction}
    assert_same_training(
        [leaf(8, 8, device=device, spread=0.5)],
        lambda x: kloss.cross_entropy(kloss.Linear(x, x, x[0]), labels, mask=labels + 1, **options),
        lambda x: F.cross_entropy(F.linear(x, x, x[0]), labels, **options),
    )

    def own_teacher(x):
        x, hotter = x.clone(), kloss.Transform(temperature=2)
        return kloss.divergence(
            x, x.detach(), "jsd", teacher_transform=hotter, inplace=True, **options
        )

    def theirs(x):
        rows = oracle.divergence(x, x / 2, "jsd")
        return rows.mean() if reduction == "mean" else rows

    assert_same_training([leaf(8, 8, device=device)], own_teacher, theirs, roundings=2)


def test_batched_upstream_gradients_are_refused():
    x = leaf(2, 5)
    loss = kloss.cross_entropy(x, torch.tensor([1, 2]), reduction="none")
    with pytest.raises(TypeError, match="is_grads_batched"):
        torch.autograd.grad(loss, x, torch.eye(2), is_grads_batched=True)


def test_a_tangent_is_refused_and_not_dropped():
    x = torch.randn(2, 5)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        kloss.cross_entropy(forward_ad.make_dual(x, x), torch.tensor([1, 2]))
