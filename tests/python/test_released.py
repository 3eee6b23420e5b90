"""What earlier releases stored still opens."""

import importlib.metadata
import json
import re
from pathlib import Path

import kloss
import oracle
import pytest
import torch
from test_report import report

RELEASED = Path(__file__).parents[1] / "released"


@pytest.mark.skipif(torch.__version__ < "2.16", reason="PyTorch 2.16 wrote the file")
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
