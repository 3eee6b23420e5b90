"""What a build says of itself, and what it does on a machine that it does not fit."""

import os
import subprocess
import sys
from importlib.metadata import version

import kloss
import pytest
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
    assert lines["cpu"] == "ok"
    if torch.cuda.is_available():
        assert ("ok" if HAS_CUDA else "CMAKE_PREFIX_PATH=PREFIX pip install") in lines["cuda:0"]
    assert status == (torch.cuda.is_available() and "cuda" not in DEVICES)


def test_the_command_fails_on_a_wrong_loss(monkeypatch, capsys):
    from kloss import __main__ as command

    monkeypatch.setattr(sys, "argv", ["kloss"])
    monkeypatch.setattr(command, "cross_entropy", lambda *given: kloss.cross_entropy(*given) * 1.1)
    assert command.main() == 1
    assert "FAILED: the result is off by 1.0e-01" in capsys.readouterr().out


def test_without_a_gpu_a_cuda_build_imports_and_says_what_it_needs():
    status, lines = report(CUDA_VISIBLE_DEVICES="")
    assert status == HAS_CUDA
    assert ("needs a GPU even for host data" if HAS_CUDA else "ok") in lines["cpu"]


def test_a_linear_on_the_host_is_refused_only_without_kokkos_kernels():
    layer, labels = kloss.Linear(torch.zeros(1, 2), torch.zeros(4, 2)), torch.tensor([0])
    if kloss.build_info()["blas"] is None:
        with pytest.raises(ValueError, match="a Linear on the host needs Kokkos Kernels"):
            kloss.cross_entropy(layer, labels)
        layer = torch.zeros(1, 4)
    assert kloss.cross_entropy(layer, labels).exp().item() == pytest.approx(4)
