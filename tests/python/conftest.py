import sys

import pytest
import torch
from oracle import DEVICES


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=[torch.no_grad, torch.inference_mode])
def evaluation(request):
    return request.param


@pytest.fixture
def without_megatron(monkeypatch):
    """Once another test has imported Megatron, its drop-in asks it for the default group."""
    monkeypatch.delitem(sys.modules, "megatron.core.parallel_state", raising=False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
