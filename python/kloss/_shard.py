"""A rank's part of a vocabulary."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from ._ranks import group_named


def _members(group: dist.ProcessGroup) -> list[int]:
    return dist.get_process_group_ranks(group)


def _find_again(
    start: int, name: str | None, members: list[int], options: dict[str, bool]
) -> Shard:
    """`name` is None for the default group."""
    if not dist.is_initialized():
        raise ValueError("kloss: to load a Shard, call torch.distributed.init_process_group first")
    try:
        group = dist.group.WORLD if name is None else group_named(name)
    except RuntimeError:
        group = None
    if group is None or _members(group) != members:
        raise ValueError(
            f"kloss: this Shard's group had the ranks {members}, and is not found again. Make the "
            "same groups in the same order before loading it"
        )
    return Shard(start, group, **options)


class ShardIdentity:
    """A rank cannot tell from its own columns whether another's have changed. So each new Shard has
    contexts of its own, which are checked anew, and are kept for as long as this is."""

    numbers = itertools.count(1)
    alive: ClassVar[weakref.WeakValueDictionary[int, ShardIdentity]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.number = next(self.numbers)
        self.alive[self.number] = self


class Shard:
    """This rank holds the columns from `start`, of a vocabulary that is split over `group`.

    Keep it from step to step: its first use at each width checks, collectively, that the ranks'
    columns cover the vocabulary. With `partial_hidden`, a Linear's hidden gradient is not summed
    over the ranks. With `check_calls`, every call first compares its arguments across the ranks.
    A copy shares the group, and an unpickled one finds it again by its name and its ranks.
    """

    def __init__(
        self,
        start: int,
        group: dist.ProcessGroup | None = None,
        *,
        partial_hidden: bool = False,
        check_calls: bool = False,
    ) -> None:
        group = dist.group.WORLD if group is None else group
        if group is None:
            raise ValueError("kloss.Shard needs torch.distributed.init_process_group first")
        self.start = start
        self.partial_hidden = partial_hidden
        self.check_calls = check_calls
        self._group_name: str = group.group_name
        # Without one, it is known by its columns alone.
        self._identity = None if torch.compiler.is_compiling() else ShardIdentity()

    @property
    def group(self) -> dist.ProcessGroup:
        """Found by its name, so that a Shard does not keep a destroyed group alive."""
        return group_named(self._group_name)

    def __copy__(self) -> Shard:
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__)
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Shard:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        name = None if self.group is dist.group.WORLD else self._group_name
        options = {"partial_hidden": self.partial_hidden, "check_calls": self.check_calls}
        return _find_again, (self.start, name, _members(self.group), options)


def shard_at(start: int, group: dist.ProcessGroup, partial_hidden: bool = False) -> Shard:
    """For ranks that all change their columns together, so that one check serves every call."""
    shard = Shard(start, group, partial_hidden=partial_hidden)
    shard._identity = None
    return shard
