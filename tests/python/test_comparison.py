"""The cases of perf/peers.py, at a small size: kloss's way must solve each one's problem."""

from pathlib import Path

import pytest
import torch

PERF = Path(__file__).parents[2] / "perf"


@pytest.fixture
def peers(monkeypatch):
    monkeypatch.syspath_prepend(PERF)
    return __import__("peers")


def errors_of_kloss(peers, case):
    inputs = peers.Inputs(case, "cpu")
    others = [name for name in peers.libraries_for(inputs.problem) if not name.startswith("kloss")]
    entries = [entry for entry, _ in peers.enlist(inputs, others)]
    assert entries
    return [each for entry in entries for each in (entry["loss_error"], *entry["gradient_errors"])]


def test_each_case_agrees_with_float64(peers):
    for case in (case for cases in peers.SETS.values() for case in cases):
        sizes = {"hidden": min(case.hidden, 16), "teacher_hidden": min(case.teacher_hidden, 24)}
        errors = errors_of_kloss(peers, case._replace(rows=2048, vocab=256, **sizes))
        # Autocast rounds the operands to bfloat16.
        assert max(errors) < (2e-2 if case.batch == "autocast" else 1e-5), case.name


def test_a_saved_head_takes_the_place_of_random_tensors(peers, tmp_path):
    saved = {"hidden": torch.randn(9, 8), "weight": torch.randn(30, 8), "labels": torch.arange(9)}
    torch.save(saved, tmp_path / "head")
    case = peers.Case.of_trained(tmp_path / "head")
    assert torch.equal(peers.Inputs(case, "cpu").problem.weight, saved["weight"])
    assert max(errors_of_kloss(peers, case)) < 1e-5
