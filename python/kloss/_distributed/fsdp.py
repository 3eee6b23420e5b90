"""How FSDP2 would gather a parameter and reduce its gradient, for kloss to do the same."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.errors import ArgumentError
from .._runtime.torch_private import fsdp_divide_factor, fsdp_parameters, fsdp_temporary_shard

_REMEDY = "Call the head's own forward, or keep its parameters gathered until after the loss"


class Policy(NamedTuple):
    """A gradient is summed over the whole mesh, and then divided. None leaves a type as it is."""

    divisor: float
    gather_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None


def _policy(parameter: Any, group: Any, ranks: int) -> Policy:
    factor = fsdp_divide_factor(group)
    if isinstance(factor, torch.distributed.ReduceOp):
        raise ValueError(f"kloss: FSDP reduces the head's gradient in a way of its own. {_REMEDY}")
    # The other dimensions of the mesh have the same data.
    divisor = ranks if factor is None else float(factor * ranks / group.mesh_info.mesh.size())
    return Policy(divisor, parameter.mp_policy.param_dtype, parameter.mp_policy.reduce_dtype)


def policy_for(tensor: Any) -> Policy:
    """The policy of the FSDP group that holds a trained DTensor, or else a plain average."""
    ranks: int = tensor.device_mesh.size()
    found = set()
    for parameter, group in fsdp_parameters():
        if tensor is fsdp_temporary_shard(parameter):
            raise ValueError(
                "kloss: the head's parameter is FSDP's temporary shard, whose gradient no "
                f"optimizer sees. {_REMEDY}"
            )
        if tensor is parameter.sharded_param:
            return _policy(parameter, group, ranks)
        # A cast or traced tensor can be matched only by its shape and mesh.
        held = parameter.sharded_param
        if held.shape == tensor.shape and held.device_mesh == tensor.device_mesh:
            found.add(_policy(parameter, group, ranks))
    divisors = {each.divisor for each in found} or {ranks}
    if len(divisors) > 1:
        raise ValueError(
            f"kloss: FSDP divides gradients of the head's shape by {sorted(divisors)}, and it is "
            f"not clear which is the head's. {_REMEDY}"
        )
    return found.pop() if len(found) == 1 else Policy(divisors.pop())


def expect_reduced_gradient(tensor: Tensor) -> None:
    """Refuses FSDP's parameter after `full_tensor()`, which leaves each rank its own gradient."""
    node: Any = tensor.grad_fn
    steps = {}
    while len(inputs := [each for each, _ in node.next_functions if each is not None]) == 1:
        steps[node.name()], node = node, inputs[0]
    if "RedistributeBackward" not in steps or "_ToTorchTensorBackward" not in steps:
        return
    if any(each.is_partial() for each in steps["_ToTorchTensorBackward"].grad_placements or ()):
        return
    source = getattr(node, "variable", None)
    if any(source is parameter.sharded_param for parameter, _ in fsdp_parameters()):
        raise ArgumentError(
            "kloss: `weight` comes from full_tensor() of a parameter of FSDP, so its gradient "
            "would not be reduced over the ranks. Pass the parameter as it is"
        )
