"""The private names of PyTorch that kloss's calls use. If one moves, it raises AttributeError.

Each has no public equivalent, or one that would add microseconds to every call.
"""

from __future__ import annotations

import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils.data._utils.collate import default_collate_fn_map as default_collate_fn_map

Function = TypeVar("Function", bound=Callable[..., Any])
_C: Any = torch._C

# The dispatcher and torch.func

below_autograd = _C._AutoDispatchBelowAutograd
without_subclasses = _C.DisableTorchFunctionSubclass
without_storage: Callable[..., Any] = Tensor._make_wrapper_subclass
shared_until_written: Callable[[Tensor], Tensor] = torch._lazy_clone
refuse_storage: Callable[[Tensor, str], None] = _C._set_storage_access_error_msg
unwrap_if_dead: Callable[[Tensor], Tensor] = _C._functorch.unwrap_if_dead
under_torch_func: Callable[[], bool] = _C._are_functorch_transforms_active

_PLAIN_TYPES = (Tensor, nn.Parameter)


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor inside the wrappers of torch.func's transforms."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def eagerly(function: Function) -> Function:
    """torch.compiler.disable, without the second that its imports take."""
    disable: Callable[[Function], Function] = vars(torch)["_disable_dynamo"]
    return disable(function)


def is_plain(tensors: Iterable[Tensor]) -> bool:
    """Whether no subclass, mode, transform or tracer needs to see an operator on these tensors."""
    if _C._len_torch_dispatch_stack() or under_torch_func() or _C._is_tracing():
        return False
    if _C._is_torch_function_mode_enabled() and _C._dispatch_tls_is_dispatch_key_included(
        _C.DispatchKey.PreDispatch
    ):
        return False
    for tensor in tensors:  # noqa: SIM110 (a generator would be slower)
        if type(tensor) not in _PLAIN_TYPES or tensor.is_meta:
            return False
    return True


# Autograd

retains_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
running_node: Callable[[], Any] = _C._current_autograd_node


def version_of(tensor: Tensor) -> int:
    """Counts the tensor's changes in place. One from inference mode has no counter."""
    return 0 if tensor.is_inference() else tensor._version


def has_tangents() -> bool:
    """Whether forward-mode differentiation is active."""
    return bool(forward_ad._current_level >= 0)


def inside_autograd_function() -> bool:
    """Unlike torch.no_grad(), a Function's forward also turns off forward-mode derivatives."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def current_checkpoint() -> object:
    """What identifies the run of a non-reentrant checkpoint that this is in, or None.

    PyTorch 2.7 shows only whether saved tensors are hooked, and not by what.
    """
    top = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)
    if top is None:
        return hooks_saved_tensors() or None
    pack, _ = top(False) or (None, None)
    return pack if getattr(pack, "__module__", "") == "torch.utils.checkpoint" else None


def hooks_saved_tensors() -> bool:
    """Whether a checkpoint or an offloader takes the saved tensors."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def backward_reaches(node: Any) -> bool:
    """Whether the running backward, which may be for some inputs only, reaches this node."""
    try:
        return node is not None and bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # the node is one of the leaves of autograd.grad
        return True


def after_backward(callback: Callable[[], None]) -> None:
    """Does nothing unless a backward is running."""
    if _C._current_graph_task_id() != -1:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def tensor_references(tensor: Tensor) -> int:
    return tensor._use_count()


def storage_references(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return int(_C._storage_Use_Count(storage._cdata))


# The compiler


def run_while_compiling(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without the second that its imports take."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_compiling
def _is_exporting() -> bool:
    """Older compilers trace torch.compiler.is_exporting as true, whatever they compile for."""
    return torch.compiler.is_exporting()


def traces_or_transforms() -> bool:
    """Whether torch.export, torch.jit.trace or torch.func is at work."""
    jit: Any = torch.jit
    return _is_exporting() or jit.is_tracing() or under_torch_func()


def _tracer() -> Any:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()


@run_while_compiling
def traces_subgraph() -> bool:
    """Whether the compiler is inside an autograd function, a checkpoint or the like."""
    return not _tracer().output.is_root_tracer()


@run_while_compiling
def traced_assignments() -> int:
    """How many statements like `values[index] = other`, on floats, the compiler has traced."""
    nodes = _tracer().output.graph.find_nodes(op="call_function", target=operator.setitem)
    return sum(node.args[0].meta["example_value"].is_floating_point() for node in nodes)


@run_while_compiling
def _must_make_one_graph() -> bool:
    return bool(_tracer().one_graph)


def traces_one_graph() -> bool:
    """Whether the compiler traces this, with fullgraph=True."""
    return torch.compiler.is_dynamo_compiling() and _must_make_one_graph()


def eager_unless_one_graph(function: Function) -> Function:
    """Breaks the compiler's graph at this function, where that is allowed."""
    eager = eagerly(function)

    def wrapper(*given: Any, **named: Any) -> Any:
        return (function if traces_one_graph() else eager)(*given, **named)

    return cast(Function, wrapper)


def traced_places() -> list[tuple[str, int | None]]:
    """The files and lines that the compiler is tracing, if any, the innermost first."""
    context = torch._guards.TracingContext
    stack = context.extract_stack() if context.try_get() else ()
    return [(frame.filename, frame.lineno) for frame in reversed(stack)]


def skip_version_check(tensor: Tensor) -> None:
    """Lets a compiled backward use the tensor although it has changed since forward."""
    from torch.fx.experimental import proxy_tensor

    # Without this function, the compiled backward raises an error for a changed tensor.
    for proxy in getattr(proxy_tensor, "_get_proxies", lambda _: [])(tensor):
        proxy.node.meta["saved_tensor_with_no_vc_check"] = True


# CUDA

if torch.backends.cuda.is_built():
    current_device: Callable[[], int] = _C._cuda_getDevice
    current_stream: Callable[[int], int] = _C._cuda_getCurrentRawStream
    allocate: Callable[[int, int], int] = _C._cuda_cudaCachingAllocator_raw_alloc
    free: Callable[[int], None] = _C._cuda_cudaCachingAllocator_raw_delete

# Modules


def pre_hooks_of(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def hooks_of(module: nn.Module) -> list[object]:
    return [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    ]


def global_hooks() -> list[object]:
    return [
        *nn.modules.module._global_forward_pre_hooks.values(),
        *nn.modules.module._global_forward_hooks.values(),
        *nn.modules.module._global_backward_pre_hooks.values(),
        *nn.modules.module._global_backward_hooks.values(),
    ]


# The name of the method by which nn.DataParallel copies a module.
REPLICATE: str = nn.Module._replicate_for_data_parallel.__name__


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in module.__dict__


# Process groups, DDP and FSDP2


def inside_ddps_sink() -> bool:
    """DDP may pass a model's outputs through an autograd function that copies them."""
    sink = nn.parallel.distributed._DDPSink.forward.__code__
    return any(frame.f_code is sink for frame, _ in islice(traceback.walk_stack(None), 8))


def is_under_fsdp(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in module.__dict__


def fsdp_modules_that_free(weight: Tensor) -> list[nn.Module]:
    """If FSDP2 has gathered this memory and frees it after forward: the modules of that unit."""
    for parameter, group in fsdp_parameters():
        gathered = getattr(parameter, "_unsharded_param", None)
        if gathered is not None and _C._is_alias_of(gathered, weight):
            return list(group.modules) if group._reshard_after_forward else []
    return []


def group_named(name: str) -> Any:
    registry: Any = torch.distributed.distributed_c10d
    return registry._resolve_process_group(name)


def fsdp_parameters() -> Iterator[tuple[Any, Any]]:
    """FSDP2's record of each parameter that it holds, and of that parameter's group."""
    if "torch.distributed.fsdp" not in sys.modules:
        return
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    for reference in list(_module_state_mapping.values()):
        state: Any = reference()
        if isinstance(state, FSDPState):
            for group in _either(state, "_fsdp_param_groups", "_fsdp_param_group"):
                yield from ((parameter, group) for parameter in group.fsdp_params)


def _either(owner: Any, name: str, former_name: str) -> list[Any]:
    """A list that in earlier versions of PyTorch was one optional element."""
    found = getattr(owner, name) if hasattr(owner, name) else [getattr(owner, former_name)]
    return [each for each in found if each is not None]


def fsdp_divide_factor(group: Any) -> Any:
    """None for FSDP's own average. PyTorch 2.7 has a ReduceOp in place of a number."""
    if hasattr(group, "gradient_divide_factor"):
        return group.gradient_divide_factor
    return group.reduce_scatter_reduce_op


def fsdp_temporary_shard(parameter: Any) -> Tensor | None:
    """What FSDP puts in the module between forward and backward, if it reshards in part."""
    if parameter.sharded_state.name != "SHARDED_POST_FORWARD":
        return None
    shard: Tensor = parameter._sharded_post_forward_param
    return shard
