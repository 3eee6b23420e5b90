"""What was written against release 0.1.0, or stored by it, still works."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from test_report import report

RELEASED = Path(__file__).parents[1] / "released"


def test_the_frozen_program_runs(tmp_path):
    command = [sys.executable, RELEASED / "program.py", tmp_path / "store"]
    subprocess.run(command, check=True, timeout=300, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})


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
