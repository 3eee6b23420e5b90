"""The same under torch.compile, which sees the library as an operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from ._autograd import makes_gradient_early
from ._engine import empty_result, run
from ._settings import (
    INPUTS,
    OWN_INTEGERS,
    REAL_OPTIONS,
    Settings,
    Tensors,
    differentiable_outputs,
    gradient_names,
    named,
    output_names,
    saved_names,
)


def _unpack(
    names: str,
    values: list[Tensor],
    wanted: str,
    keys: str,
    reals: list[float],
    integers: list[int],
    group: str,
) -> tuple[Tensors, Tensors, Settings]:
    """`keys` names the reals and then the integers, but for the last, which are Python's own."""
    options = dict(zip(keys.split(), [*reals, *integers], strict=False))
    settings = Settings._make([options, *integers[-OWN_INTEGERS:], group])
    tensors = dict(zip(names.split(), values, strict=True))
    return (
        tensors,
        {name: empty_result(name, tensors, settings) for name in wanted.split()},
        settings,
    )


def _call(verb: str, tensors: Tensors, results: Tensors, settings: Settings) -> list[Tensor]:
    # Backward uses up what was kept in 16 bits, and an operator must leave its inputs as they are.
    if "kept" in tensors and tensors["kept"].dtype == torch.bfloat16:
        tensors["kept"] = tensors["kept"].clone()
    run(verb, tensors | results, settings)
    return list(results.values())


@custom_op("kloss::call", mutates_args=())
def _operator(
    verb: str,
    names: str,
    values: list[Tensor],
    wanted: str,
    keys: str,
    reals: list[float],
    integers: list[int],
    group: str,
) -> list[Tensor]:
    return _call(verb, *_unpack(names, values, wanted, keys, reals, integers, group))


@_operator.register_fake
def _shapes(verb: str, *arguments: Any) -> list[Tensor]:
    return list(_unpack(*arguments)[1].values())


@custom_op("kloss::call_into", mutates_args=["results"])
def _operator_into(
    results: list[Tensor],
    verb: str,
    names: str,
    values: list[Tensor],
    wanted: str,
    keys: str,
    reals: list[float],
    integers: list[int],
    group: str,
) -> None:
    """An operator that changes a tensor cannot also return a list."""
    tensors, _, settings = _unpack(names, values, "", keys, reals, integers, group)
    _call(verb, tensors, dict(zip(wanted.split(), results, strict=True)), settings)


def _run(
    verb: str,
    tensors: Tensors,
    wanted: list[str],
    settings: Settings,
    weight_grad: Tensor | None = None,
) -> list[Tensor]:
    reals = {key: value for key, value in settings.options.items() if key in REAL_OPTIONS}
    integers = {key: value for key, value in settings.options.items() if key not in reals}
    own: list[Any] = list(settings)[1:-1]
    arguments = (
        verb,
        " ".join(tensors),
        list(tensors.values()),
        " ".join(wanted if weight_grad is None else [*wanted, "gradient.weight"]),
        " ".join([*reals, *integers]),
        [float(value) for value in reals.values()],
        [int(value) for value in [*integers.values(), *own]],
        settings.group_name,
    )
    results: list[Tensor]
    if weight_grad is None:
        results = _operator(*arguments)
    else:
        results = [empty_result(name, tensors, settings) for name in wanted]
        _operator_into([*results, weight_grad], *arguments)
    return results


class TracedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: Settings, weight_grad: Tensor | None, *inputs: Tensor | None
    ) -> tuple[Tensor, ...]:
        tensors = named(inputs)
        outputs = output_names(settings)
        early = makes_gradient_early(tensors, settings)
        kept = gradient_names(settings) if early else saved_names(settings)
        results = _run(
            "forward_backward" if early else "forward", tensors, outputs + kept, settings
        )
        ctx.settings, ctx.early, ctx.weight_grad = settings, early, weight_grad
        ctx.names = [] if early else [*tensors, *kept]
        ctx.save_for_backward(*([] if early else tensors.values()), *results[len(outputs) :])
        ctx.mark_non_differentiable(*results[len(differentiable_outputs(settings)) : len(outputs)])
        return tuple(results[: len(outputs)])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        settings: Settings = ctx.settings
        wanted = gradient_names(settings)
        if ctx.early:
            values = [(each.float() * upstream[0]).to(each.dtype) for each in ctx.saved_tensors]
        else:
            tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
            for index, name in enumerate(differentiable_outputs(settings)):
                tensors["upstream." + name] = upstream[index]
            values = _run("backward", tensors, wanted, settings, ctx.weight_grad)
        gradients = dict(zip(wanted, values, strict=True))
        return (None, None, *[gradients.get("gradient." + name) for name in INPUTS])
