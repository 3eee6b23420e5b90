import pytest
from launch import run_ranks
from oracle import DEVICES

ON_GPUS = "cuda" in DEVICES


@pytest.mark.parametrize(("backend", "size"), [("gloo", 2), ("gloo", 3)] + [("nccl", 2)] * ON_GPUS)
def test_ranks_give_the_unsharded_values(tmp_path, backend, size):
    run_ranks("sharded_checks.py", backend, size, tmp_path / "store")


@pytest.mark.parametrize("backend", ["gloo"] + ["nccl"] * ON_GPUS)
def test_a_mesh_gives_the_undistributed_values(tmp_path, backend):
    run_ranks("mesh_checks.py", backend, 4, tmp_path / "store")
