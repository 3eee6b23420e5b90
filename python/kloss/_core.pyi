from collections.abc import Callable

from ._ranks import Ranks

SAVED_WIDTH: int
# An enumerator is passed as its index in one of these.
VERBS: tuple[str, ...]
TYPES: tuple[str, ...]
DIVERGENCES: tuple[str, ...]
REDUCTIONS: tuple[str, ...]
TERMS: tuple[str, ...]
OPTIONS: tuple[str, ...]
REAL_OPTIONS: tuple[str, ...]

def has_epilogue(device: int, /) -> bool: ...

class Context:
    def __init__(
        self, device: int, stream: int, budget: int | None, ranks: Ranks | None
    ) -> None: ...
    def run(
        self,
        verb: int,
        arrays: dict[str, tuple[int, ...]],
        options: dict[str, float],
        budget: int | None,
        allocate: Callable[[int], int],
    ) -> None: ...
    def rescale(self, gradient: tuple[int, ...], factor: tuple[int, ...], /) -> None: ...
    def start_blas(self) -> None: ...
    def share_error(self, ranks: Ranks, error: str, /) -> None: ...
    def blocks_made_again(self) -> int: ...
    def check(self) -> None: ...
    def description(self) -> str: ...
