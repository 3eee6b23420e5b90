"""What earlier releases stored still opens."""

import importlib.metadata
import json
import pickle
import re
from pathlib import Path

import kloss
import oracle
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from test_report import report
from torch.testing import assert_close

RELEASED = Path(__file__).parents[1] / "released"
reads_exports = pytest.mark.skipif(torch.__version__ < "2.16", reason="PyTorch 2.16 wrote the file")


class StoredModel(torch.nn.Module):
    """The class in patched_model.pt. One of transformers would tie that file to their version."""

    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(4, 9, bias=False)

    @classmethod
    def can_generate(cls):
        return True

    def get_output_embeddings(self):
        return self.head

    @property
    def loss_function(self):
        from transformers.loss.loss_utils import ForCausalLMLoss

        return getattr(self, "_loss_function", ForCausalLMLoss)

    def forward(self, hidden, labels=None):
        logits = self.head(hidden)
        return self.loss_function(logits, labels, 9), logits


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_top_k_that_0_2_saved_opens_whole(weights_only):
    top = torch.load(RELEASED / "top_k.pt", weights_only=weights_only)
    assert (type(top), top.tail, top.tail_floor) == (kloss.TopK, "drop", 1e-4)
    assert top.ids.tolist() == [[3, 0], [5, -1]]
    assert top.log_probs.tolist() == [[-0.5, -2.0], [-0.25, 0.0]]


def test_the_other_values_that_0_2_saved_open_whole():
    saved = torch.load(RELEASED / "values.pt", weights_only=False)
    head, teacher, transform, scores, result = saved
    kinds = [kloss.Linear, kloss.Probabilities, kloss.Transform, kloss.Scores, kloss.TokenLoss]
    assert [type(each) for each in saved] == kinds
    assert (transform.scale, transform.softcap, transform.temperature) == (2, 30, 0.5)
    assert (scores.log_probs.tolist(), result.terms.entropy.tolist()) == ([[-1]], [3])
    expected = F.cross_entropy(head.hidden @ head.weight.T, teacher.values)
    assert_close(kloss.divergence(head, teacher, "cross_entropy"), expected)


def test_a_model_that_0_2_patched_is_still_patched():
    model = torch.load(RELEASED / "patched_model.pt", weights_only=False)
    hidden, labels = torch.randn(1, 5, 4), torch.randint(9, (1, 5))
    loss, logits = model(hidden, labels=labels)
    assert type(logits) is not torch.Tensor
    assert_close(loss, F.cross_entropy(F.linear(hidden, model.head.weight)[0, :-1], labels[0, 1:]))


def test_a_shard_that_0_2_pickled_finds_its_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        shard = pickle.loads((RELEASED / "shard.pickle").read_bytes())
        assert (shard.start, shard.partial_hidden, shard.check_calls) == (16, True, True)
        assert shard.group is dist.group.WORLD
    finally:
        dist.destroy_process_group()


@reads_exports
def test_a_linear_head_that_0_2_exported_still_runs():
    program = torch.export.load(RELEASED / "linear_head.pt2").module()
    hidden, weight, labels = torch.randn(3, 4), torch.randn(9, 4), torch.tensor([8, -100, 2])
    expected = F.cross_entropy(hidden @ weight.T / 2, labels, label_smoothing=0.25)
    assert_close(program(hidden, weight, labels), expected)


@reads_exports
def test_a_program_that_0_2_exported_still_softens_the_student_alone():
    program = torch.export.load(RELEASED / "softened_student.pt2").module()
    logits, teacher, temperatures = torch.randn(3, 8), torch.randn(3, 8), torch.rand(3) + 1
    top = kloss.top_k(teacher, 2)
    u, v = logits.double() / 2, teacher.double()
    rows = [oracle.divergence(u, v / each, "forward_kl") for each in (3, temperatures[:, None], 1)]
    rows += [oracle.top_k_divergence(u, top, "forward_kl")] * 2
    found = program(logits, teacher, top.ids, top.log_probs, temperatures)
    oracle.assert_loss(torch.stack(found), torch.stack(rows).mean(-1))


def test_the_package_has_the_version_of_the_headers():
    header = (RELEASED.parents[1] / "include/kloss/version.h").read_text()
    assert importlib.metadata.version("kloss") == ".".join(re.findall(r"_\w+ (\d+)$", header, re.M))


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.json")), ids=lambda path: path.name)
@pytest.mark.parametrize("command", ["table", "chart", "compare"])
def test_stored_results_open_whole(path, command):
    outcome = report(command, *[path] * (2 if command == "compare" else 1))
    assert outcome.returncode == 0, outcome.stderr
    cases = json.loads(path.read_text())["benchmarks"]
    for case in cases[:1] if command == "compare" else cases:
        assert f"{case['ratio']:.{3 if command == 'compare' else 2}f}" in outcome.stdout
