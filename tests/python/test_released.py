"""What was written against release 0.1.0, or stored by it, still works."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from test_report import report

RELEASED = Path(__file__).parents[1] / "released"


def test_the_frozen_program_runs(tmp_path):
    command = [sys.executable, RELEASED / "program.py", tmp_path / "store"]
    subprocess.run(command, check=True, timeout=300, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})


@pytest.mark.parametrize("path", RELEASED.glob("*.json"), ids=lambda path: path.name)
@pytest.mark.parametrize("command", ["table", "chart", "compare"])
def test_stored_results_open_whole(path, command):
    outcome = report(command, *[path] * (2 if command == "compare" else 1))
    assert outcome.returncode == 0, outcome.stderr
    for case in json.loads(path.read_text())["benchmarks"]:
        assert f"{case['ratio']:.{3 if command == 'compare' else 2}f}" in outcome.stdout
