from collections.abc import Callable

import torch

from ._distributed.groups import Peers, Ranks

MOST_IDS: int
MOST_AMONG: int
DEFAULT_BUDGET: int
MOST_COLUMNS: int
MOST_ROWS: int
# Inclusive, and rounded to float32: the first is just below 1e-6.
LEAST_SCALE: float
MOST_SCALE: float
OTHER_SIZES: str
# An enumerator is passed as its index in one of these.
VERBS: tuple[str, ...]
TYPES: tuple[str, ...]
DIVERGENCES: tuple[str, ...]
REDUCTIONS: tuple[str, ...]
TAILS: tuple[str, ...]
TERMS: tuple[str, ...]
KEYS: dict[str, str]  # of each field, by its name in C++
REAL_OPTIONS: tuple[str, ...]
DEFAULTS: dict[str, float]  # of each option that has one
# Each array's types, its shape, and whether it must be contiguous. An extent (axis, plus, multiple)
# is that axis's size plus `plus`, rounded up to a multiple of `multiple`.
ARRAYS: dict[str, tuple[list[str], list[tuple[str, int, int]], bool]]

def build_info() -> dict[str, str | None]: ...
def producer_serves(type: int, features: int, /) -> bool: ...
def raise_refusals_as(kind: type[Exception], /) -> None: ...
def capture_of(stream: int, /) -> int: ...
def secondary_context(device: int, /) -> int: ...
def offer_sgemm(address: int, /) -> None: ...
def make_stream() -> int: ...
def raise_errors() -> None: ...

class Deferral:
    def __init__(self, most_bytes: int, /) -> None: ...
    @property
    def is_deferred(self) -> bool: ...

class Context:
    def __init__(
        self, device: int, stream: int, budget: int | None, threads: int, ranks: Ranks | None
    ) -> None: ...
    def run(
        self,
        verb: int,
        tensors: dict[str, torch.Tensor],
        results: dict[str, torch.Tensor],
        options: dict[str, float],
        device: torch.device | None,
        budget: int | None,
        threads: int,
        function: Callable[[int, int], dict[str, torch.Tensor]] | None,
        allocate: Callable[[int], int],
        peers: Peers | None,
        held_bytes: int,
        deferral: Deferral | None,
        /,
    ) -> bool: ...
    def rescale(
        self,
        gradients: list[torch.Tensor],
        factor: torch.Tensor,
        device: torch.device | None,
        threads: int,
        /,
    ) -> bool: ...
    def finish_weight(
        self,
        deferral: Deferral,
        workspace: int,
        gradient: torch.Tensor,
        factor: torch.Tensor,
        threads: int,
        /,
    ) -> None: ...
    def description(self) -> str: ...
    def start_blas(self) -> None: ...
    def share_error(self, ranks: Ranks, error: str, /) -> None: ...
    def refuse_if_mixed(self, flag: int, threads: int, /) -> None: ...
