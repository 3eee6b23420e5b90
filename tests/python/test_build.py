"""What a build says of itself, and what it does on a machine that it does not fit."""

import os
import subprocess
import sys
from importlib.metadata import version

import kloss
import torch
from oracle import DEVICES

HAS_CUDA = kloss.build_info()["cuda"] is not None


def report(**environment):
    done = subprocess.run(
        [sys.executable, "-m", "kloss"],
        capture_output=True,
        text=True,
        env={**os.environ, **environment},
    )
    return done.returncode, {line[:18].strip(): line[19:] for line in done.stdout.splitlines()}


def test_the_version_is_the_distributions():
    assert kloss.__version__ == kloss.build_info()["version"] == version("kloss")


def test_the_command_reports_the_build_and_checks_each_device():
    status, lines = report()
    assert lines["host instructions"] in ("AVX-512", "AVX2", "NEON", "128-bit vectors")
    assert ("CUDA" in lines["back ends"]) == HAS_CUDA == (lines["cuda"] != "none")
    assert {"architecture", "blas", "cutlass"} <= set(lines)
    assert lines["cpu"].startswith("ok: ") and lines["host instructions"] in lines["cpu"]
    if torch.cuda.is_available():
        assert (", sm_" if HAS_CUDA else "CMAKE_PREFIX_PATH=PREFIX pip install") in lines["cuda:0"]
    assert status == (torch.cuda.is_available() and "cuda" not in DEVICES)


def test_the_command_fails_on_a_wrong_loss(monkeypatch, capsys):
    from kloss import __main__ as command

    monkeypatch.setattr(sys, "argv", ["kloss"])
    monkeypatch.setattr(command, "cross_entropy", lambda *given: kloss.cross_entropy(*given) * 1.1)
    assert command.main() == 1
    assert "FAILED: the result is off by 1.0e-01" in capsys.readouterr().out


def test_without_a_gpu_a_linear_runs_on_the_cpu():
    status, lines = report(CUDA_VISIBLE_DEVICES="")
    assert status == 0 and lines["blas"] != "none"
    assert lines["cpu"].startswith("ok: Host" if HAS_CUDA else "ok: ")
