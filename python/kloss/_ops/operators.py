"""The library as PyTorch operators, which subclasses, modes and compilers can see.

`kloss::forward` returns a call's outputs, and then what it saves for backward. `kloss::backward`
returns the gradients. `kloss::backward_into` writes them, and adds to the last, `weight_grad`.
`kloss::deferred_weight` lets a traced backward finish a gradient that an eager forward deferred.
Exported programs name the first three operators, so their schemas cannot change.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .._runtime import deferred_weight
from .._runtime.arrays import expect_device, expect_storage
from .._runtime.call import (
    DIFFERENTIABLE,
    REAL_OPTIONS,
    Options,
    Tensors,
    gradient_names,
    names_in,
    student_rows,
)
from .._runtime.engine import run
from .._runtime.results import empty_results
from .exported_programs import migrate
from .forward_plan import ForwardPlan
from .weight_grad import compiled_backward_reaches, in_turn

library = torch.library.Library("kloss", "DEF")
_CALL = "Tensor[] values, str names, SymInt[] integers, Scalar[] reals, str keys, str group"
for _schema in (
    f"forward({_CALL}) -> Tensor[]",
    f"backward({_CALL}) -> Tensor[]",
    f"backward_into(Tensor(a!)[] results, {_CALL}) -> ()",
    "deferred_weight(Tensor workspace, SymInt[] shape, ScalarType dtype) -> Tensor",
):
    library.define(_schema, tags=[torch.Tag.pt2_compliant_tag])

_GROUPS = ("group_name", "peer_groups")
Packed = tuple[list[Tensor], str, list[int], list[float], str, str]


def pack(tensors: Tensors, options: Options) -> Packed:
    reals: Options = {key: torch.sym_float(options[key]) for key in options if key in REAL_OPTIONS}
    integers = {key: options[key] for key in options if key not in reals and key not in _GROUPS}
    # torch.export cannot save an empty list of numbers.
    reals = reals or {"scale": 1.0}
    return (
        list(tensors.values()),
        " ".join(tensors),
        list(integers.values()),
        list(reals.values()),
        " ".join([*integers, *reals]),
        " ".join([options.get("group_name", ""), *options.get("peer_groups", ())]),
    )


def unpack(
    values: list[Tensor], names: str, integers: list[int], reals: list[float], keys: str, group: str
) -> tuple[Tensors, Options]:
    options: Options = dict(zip(keys.split(), [*integers, *reals], strict=True))
    name, *peers = group.split(" ")
    if name:
        options["group_name"] = name
    if peers:
        options["peer_groups"] = peers
    tensors = dict(zip(names.split(), values, strict=True))
    migrate(tensors, options)
    return tensors, options


def forward(tensors: Tensors, options: Options) -> list[Tensor]:
    results: list[Tensor] = torch.ops.kloss.forward.default(*pack(tensors, options))
    return results


def backward(tensors: Tensors, options: Options) -> Tensors:
    names = gradient_names(tensors, options)
    if "weight_grad" not in tensors:
        values = torch.ops.kloss.backward.default(*pack(tensors, options))
        return dict(zip(names, values, strict=True))
    results = empty_results(names, tensors, options)
    inputs = {name: tensor for name, tensor in tensors.items() if name != "weight_grad"}
    written = [*results.values(), tensors["weight_grad"]]
    torch.ops.kloss.backward_into.default(written, *pack(inputs, options))
    return results


def run_backward(tensors: Tensors, results: Tensors, options: Options, is_last: bool) -> None:
    """Also adds to `weight_grad`. Only the last backward may overwrite the kept exponentials."""
    if "kept" in tensors and not is_last and tensors["kept"].dtype == torch.bfloat16:
        expect_storage("kept", tensors["kept"])
        tensors = tensors | {"kept": tensors["kept"].clone()}
    if "weight_grad" not in tensors:
        run("backward", tensors, results, options)
        return
    buffer = tensors["weight_grad"]
    expect_storage("weight_grad", buffer)
    results, options = results | {"gradient.weight": buffer}, options | {"add_to.weight": 1}
    with in_turn(buffer):
        run("backward", tensors, results, options)


def _forward(*packed: Any, runs: bool = True) -> list[Tensor]:
    tensors, options = unpack(*packed)
    plan = ForwardPlan(tensors, options)
    results = empty_results(plan.outputs + plan.saves, tensors, options)
    if not runs:
        # One tensor on the meta device brings a call here, though the others have values.
        for name, tensor in tensors.items():
            if tensor.is_meta:
                expect_device(name, tensor, student_rows(tensors).device)
        return list(results.values())
    if "kept" in results:
        # An operator's results must be repeatable, and skipped rows and padding are not written.
        results["kept"].zero_()
    run(plan.verb, tensors, results, options)
    return list(results.values())


def _backward(*packed: Any, runs: bool = True) -> list[Tensor]:
    tensors, options = unpack(*packed)
    results = empty_results(gradient_names(tensors, options), tensors, options)
    if runs:
        run_backward(tensors, results, options, is_last=False)
    return list(results.values())


def _backward_into(results: list[Tensor], *packed: Any, runs: bool = True) -> None:
    tensors, options = unpack(*packed)
    tensors["weight_grad"] = results[-1]
    named = dict(zip(gradient_names(tensors, options), results[:-1], strict=True))
    if not runs:
        return
    if not compiled_backward_reaches(tensors["weight"]):
        del tensors["weight_grad"]
    run_backward(tensors, named, options, is_last=False)


def _deferred_weight(
    workspace: Tensor, shape: list[int], dtype: torch.dtype, runs: bool = True
) -> Tensor:
    if not runs:
        return workspace.new_empty(shape, dtype=dtype)
    one = workspace.new_ones((), dtype=torch.float32)
    return deferred_weight.waiting[workspace.data_ptr()].finish(workspace, one)


def _define(name: str, kernel: Callable[..., Any]) -> None:
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake("kloss::" + name, lambda *given: kernel(*given, runs=False))


def _one_by_one(operator: Callable[..., list[Tensor]]) -> Callable[..., Any]:
    """A rule for vmap, which calls the operator once for each element of the batch."""

    def rule(info: Any, dims: Any, values: list[Tensor], *rest: Any) -> Any:
        def part(index: int) -> list[Tensor]:
            pairs = zip(values, dims[0], strict=True)
            return [value if dim is None else value.select(dim, index) for value, dim in pairs]

        if info.batch_size == 0:
            raise ValueError("kloss cannot vmap over nothing; the batch is empty")
        calls = [operator(part(index), *rest) for index in range(info.batch_size)]
        results = [torch.stack(each) for each in zip(*calls, strict=True)]
        return results, [0] * len(results)

    return rule


def _flops(tensors: Tensors, options: Options, with_gradient: bool) -> int:
    """The FLOPs of the fewest GEMMs that the call needs. With `among`, it may need none."""
    if "among" in tensors:
        return 0
    products = {"": int("kept" not in tensors), "teacher_": 1}
    if with_gradient:
        trained = names_in(options["gradients"], DIFFERENTIABLE)
        products[""] += ("hidden" in trained) + ("weight" in trained)
    return sum(
        2 * count * math.prod(tensors[of + "hidden"].shape) * tensors[of + "weight"].shape[0]
        for of, count in products.items()
        if of + "hidden" in tensors
    )


def _forward_flops(*packed: Any, **_: Any) -> int:
    call = unpack(*packed)
    return _flops(*call, ForwardPlan(*call).differentiated is not None)


def _backward_flops(*arguments: Any, **_: Any) -> int:
    return _flops(*unpack(*arguments[-6:]), True)


_define("forward", _forward)
_define("backward", _backward)
_define("backward_into", _backward_into)
_define("deferred_weight", _deferred_weight)
for _operator in (torch.ops.kloss.forward.default, torch.ops.kloss.backward.default):
    torch.library.register_vmap(_operator, _one_by_one(_operator))
register_flop_formula(torch.ops.kloss.forward, get_raw=True)(_forward_flops)
register_flop_formula(torch.ops.kloss.backward, get_raw=True)(_backward_flops)
register_flop_formula(torch.ops.kloss.backward_into, get_raw=True)(_backward_flops)
