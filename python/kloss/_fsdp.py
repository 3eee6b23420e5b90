"""What FSDP2 would do to the gradient of a parameter that is used behind its back."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

_REMEDY = "Call the head's own forward, or keep its parameters gathered until after the loss"


def _parameters() -> Iterator[tuple[Any, Any]]:
    """Each one that FSDP holds, with its group. PyTorch has no public way to them."""
    registry = sys.modules.get("torch.distributed._composable_state")
    for reference in list(getattr(registry, "_module_state_mapping", {}).values()):
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in groups or filter(None, [getattr(state, "_fsdp_param_group", None)]):
            for parameter in group.fsdp_params:
                yield parameter, group


def _divisor(group: Any, ranks: int) -> float:
    if getattr(group, "reduce_scatter_reduce_op", None) is not None:
        raise ValueError(f"kloss: FSDP reduces the head's gradient in a way of its own. {_REMEDY}")
    factor = getattr(group, "gradient_divide_factor", None)
    # The other dimensions of the mesh have the same data.
    return ranks if factor is None else float(factor * ranks / group.mesh_info.mesh.size())


def gradient_divisor(tensor: Any) -> float:
    """What a DTensor's gradient is divided by, once it is summed over its whole mesh."""
    ranks: int = tensor.device_mesh.size()
    found = set()
    for parameter, group in _parameters():
        if tensor is getattr(parameter, "_sharded_post_forward_param", None):
            raise ValueError(
                "kloss: the head's parameter is FSDP's temporary shard, whose gradient no "
                f"optimizer sees. {_REMEDY}"
            )
        if tensor is parameter.sharded_param:
            return _divisor(group, ranks)
        # A cast or a traced tensor is known only by its looks.
        held = parameter.sharded_param
        if held.shape == tensor.shape and held.device_mesh == tensor.device_mesh:
            found.add(_divisor(group, ranks))
    if len(found) > 1:
        raise ValueError(
            f"kloss: FSDP divides gradients of the head's shape by {sorted(found)}, and it is not "
            f"clear which is the head's. {_REMEDY}"
        )
    return found.pop() if found else ranks
