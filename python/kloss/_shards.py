"""Shard: a rank's part of a vocabulary."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from ._distributed.groups import ShardIdentity
from ._runtime.torch_private import group_named


class Shard:
    """This rank's columns of a vocabulary that is split over ranks.

    Keep it from step to step: its first use at each width checks, collectively, that the ranks'
    columns cover the vocabulary. A copy shares the group, and an unpickled Shard finds the group
    again by its name and its ranks.

    Args:
        start: this rank's first column.
        group: the ranks that share the vocabulary; by default, all.
        partial_hidden: leaves a Linear's hidden gradient for the caller to sum over the ranks.
        check_calls: makes every call first compare its arguments across the ranks.
        reuse_check: lets a new Shard skip the check if an earlier one had the same columns. That
            is right only if all ranks change their columns together, as equal shards do.
    """

    def __init__(
        self,
        start: int,
        group: dist.ProcessGroup | None = None,
        *,
        partial_hidden: bool = False,
        check_calls: bool = False,
        reuse_check: bool = False,
    ) -> None:
        group = dist.group.WORLD if group is None else group
        if group is None:
            raise ValueError("kloss.Shard needs torch.distributed.init_process_group first")
        self.start = start
        self.partial_hidden = partial_hidden
        self.check_calls = check_calls
        self._group_name: str = group.group_name
        # Without an identity, a Shard's contexts are found by its columns alone.
        self._identity = None if reuse_check or torch.compiler.is_compiling() else ShardIdentity()

    @property
    def group(self) -> dist.ProcessGroup:
        """Found by its name, so that a Shard does not keep a destroyed group alive."""
        group: dist.ProcessGroup = group_named(self._group_name)
        return group

    def __copy__(self) -> Shard:
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__)
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Shard:
        return self.__copy__()

    def __getstate__(self) -> tuple[int, str | None, list[int], dict[str, bool]]:
        name = None if self.group is dist.group.WORLD else self._group_name
        options = {"partial_hidden": self.partial_hidden, "check_calls": self.check_calls}
        options["reuse_check"] = self._identity is None
        return self.start, name, dist.get_process_group_ranks(self.group), options

    def __setstate__(self, state: tuple[int, str | None, list[int], dict[str, bool]]) -> None:
        start, name, ranks, options = state
        if not dist.is_initialized():
            raise ValueError(
                "kloss: to load a Shard, call torch.distributed.init_process_group first"
            )
        try:
            group = dist.group.WORLD if name is None else group_named(name)
        except RuntimeError:
            group = None
        if group is None or dist.get_process_group_ranks(group) != ranks:
            raise ValueError(
                f"kloss: this Shard's group had the ranks {ranks}, and is not found again. Make "
                "the same groups in the same order before loading it"
            )
        Shard.__init__(self, start, group, **options)
