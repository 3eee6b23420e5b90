"""What a benchmark in PyTorch records about its run."""

from __future__ import annotations

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import torch

# Each package, and its distribution if that has another name.
PACKAGES = {
    **dict.fromkeys(["torch", "triton", "transformers", "liger_kernel", "unsloth_zoo"]),
    **{"quack": "quack-kernels", "fla": "fla-core", "coda": "coda-kernels"},
    **dict.fromkeys(["orda_kernel", "fast_llm", "transformer_engine", "cut_cross_entropy"]),
}


def facts(device: str, commit: str | None) -> dict[str, str]:
    versions = []
    for package in filter(sys.modules.__contains__, PACKAGES):
        found = metadata.distributions(name=PACKAGES[package] or package)
        versions += [f"{package} {each.version}" for each in found][:1]
    if commit is None:
        arguments = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
        commit = subprocess.run(arguments, capture_output=True, text=True).stdout.strip()
    threads = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    return {
        "backend": torch.cuda.get_device_name() if device == "cuda" else threads,
        "versions": ", ".join(versions),
        "commit": commit or "unknown",
    }
