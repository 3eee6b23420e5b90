"""The drop-ins inside Liger's own model code. .ci/frameworks installs that."""

import pickle

import pytest
import torch
from kloss.compat import liger
from oracle import labels_for, leaf

loss_utils = pytest.importorskip("liger_kernel.transformers.model.loss_utils")


@pytest.mark.parametrize("compiles", [False, True])
def test_its_model_code_takes_our_output(monkeypatch, device, compiles):
    name = "liger_fused_linear_cross_entropy"
    monkeypatch.setattr(loss_utils.F, name, getattr(liger, name))
    inputs = leaf(6, 8, device=device), leaf(30, 8, device=device), labels_for((6,), 30, device)
    ours = liger.liger_fused_linear_cross_entropy(
        *inputs, reduction="sum", return_token_accuracy=True
    )
    theirs = loss_utils.fixed_fused_linear_cross_entropy
    if compiles:
        theirs = torch.compile(theirs, fullgraph=True, backend="aot_eager")
    found = theirs(*inputs, num_items_in_batch=4, return_token_accuracy=True)
    assert found.loss == ours.loss / 4 and found.token_accuracy == ours.token_accuracy
    assert isinstance(ours, liger.CrossEntropyOutput)
    ours.loss = ours.loss.detach()
    assert pickle.loads(pickle.dumps(ours)).loss == ours.loss
