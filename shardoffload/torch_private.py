"""What we need from torch that is private or differs between releases. Tests pin each item."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import _muon
from torch.utils._python_dispatch import _disable_current_modes

# Renamed in torch 2.13.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

flatten_all = torch._C._nn.flatten_dense_tensors  # One tensor is viewed if it can be, and several are joined.
set_data = Tensor.data.__set__  # type: ignore[attr-defined]  # It passes by a subclass's own `data`.
fused_adamw = torch._fused_adamw_
orthogonalize, muon_learning_rate = _muon._zeropower_via_newtonschulz, _muon._adjust_lr
never_compile = torch._disable_dynamo  # Unlike torch.compiler.disable, it does not import the compiler.
no_torch_function: Any = torch._C._disabled_torch_function_impl
in_func_transform = torch._C._are_functorch_transforms_active
profiling = torch.autograd._profiler_enabled
will_run_in_this_backward = torch._C._will_engine_execute_node
without_torch_function = torch._C.DisableTorchFunctionSubclass


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_backward_node() -> bool:
    """Unlike `in_backward`, it is false in the callbacks that run when backward ends."""
    return torch._C._current_autograd_node() is not None


def call_when_backward_ends(callback: Callable[[], None]) -> None:
    """If backward raises, the callback is dropped without being called."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def active_saved_tensor_hooks() -> tuple[Callable, Callable] | None:
    """The innermost pair of pack and unpack hooks, which is the only one that autograd calls."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Hides the block's operations from modes such as selective checkpointing's, but not from tensor subclasses."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def hide_from_compiler(files: Iterable[str]) -> None:
    """`torch.compile` breaks its graph at calls into these files, and runs them as they are written."""
    from torch._dynamo import trace_rules  # Importing the compiler takes a second.

    trace_rules.SKIP_DIRS.extend(files)
    trace_rules._recompile_re()


def wrap_backward(wrapper: Callable[..., Any]) -> None:
    """Makes every `backward` and `autograd.grad` call `wrapper(run, *args, **kwargs)`, where `run` is the original."""
    torch.autograd._engine_run_backward = partial(wrapper, torch.autograd._engine_run_backward)


def wrap_function_apply(wrapper: Callable[..., Any]) -> None:
    """Makes every `autograd.Function.apply` call `wrapper(function_class, *args, **kwargs)`.

    This replaces what `Function.apply` finds through `super()`, so it also reaches an `apply` that was bound earlier.
    """
    torch.autograd.function._SingleLevelFunction.apply = classmethod(wrapper)  # type: ignore[attr-defined]


def apply_function(function_class: Any, *args: Any, **kwargs: Any) -> Any:
    """The original that `wrap_function_apply` replaces."""
    return vars(torch._C._FunctionBase)["apply"](function_class, *args, **kwargs)


def version(tensor: Tensor) -> int:
    """How often a tensor, or a view of it, has been written in place."""
    return tensor._version


def sharing_version(stamp: Tensor, data: Tensor) -> Tensor:
    """`data` under the version counter of `stamp`, so that a write to either shows in both."""
    tensor = stamp.detach()
    tensor.data = data
    return tensor


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """Where a module keeps its own parameters. Plain tensors may stand in for them here."""
    return module._parameters


def child_slots(module: nn.Module) -> dict[str, Any]:
    return module._modules


def registries(module: nn.Module) -> dict[str, Any]:
    """The attributes in which a module lists its children, parameters, buffers and what to run after a load."""
    names = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "_load_state_dict_post_hooks")
    return {name: getattr(module, name) for name in names}


def wrap_call(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Makes calling the module run `wrapper(call, *args, **kwargs)`, where `call` runs its hooks and its forward.

    This takes the place that `module.compile()` uses, because copies of the module leave that one out.
    """
    call = module._compiled_call_impl or partial(_call_with_hooks, weakref.ref(module))
    module._compiled_call_impl = partial(wrapper, call)


def _call_with_hooks(module: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    return module()._call_impl(*args, **kwargs)


def is_tracing() -> bool:
    """Whether the compiler is inspecting real tensors. `torch.compiler.is_compiling` covers only the traced code."""
    return torch._guards.CompileContext.try_get() is not None


def count_tensors_on_storage(tensor: Tensor) -> int:
    """How many tensors share this one's storage, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # The storage's Python object holds it too.


def forbid_raw_access(tensor: Tensor) -> None:
    """Makes C++ code that asks for the address of a tensor with no memory raise, where it would crash."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def set_parameter_slots(module: nn.Module, slots: Any) -> None:
    vars(module)["_parameters"] = slots


def parameter_sharing_version(cls: Any, stamp: Tensor, data: Tensor) -> Any:
    """Like `sharing_version`, as an instance of a subclass of `nn.Parameter` that requires no gradient yet."""
    parameter = Tensor._make_subclass(cls, stamp)
    set_data(parameter, data)
    return parameter


def viewed(tensor: Tensor) -> Tensor:
    """What a tensor is a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def make_wrapper(cls: Any, like: Tensor, device: torch.device) -> Any:
    """A tensor with the geometry and dtype of `like`, and no memory of its own."""
    return Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def become(tensor: Tensor, other: Tensor) -> None:
    """Gives `tensor` the class and contents of `other`, so that every reference to it follows."""
    tensor.__class__ = other.__class__
    torch._C._swap_tensor_impl(tensor, other)


def user_hooks(parameter: Tensor) -> tuple[list[Callable], list[Callable]]:
    """The gradient hooks and the post-accumulation hooks that a plain parameter has."""
    before, after = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    return list((before or {}).values()), list((after or {}).values())


def skip_hooks_without_a_gradient(parameter: Tensor) -> None:
    """Autograd calls a parameter's hooks even if its node gave it nothing, unlike for an unused parameter."""
    for hooks, guard in (parameter._backward_hooks, _if_given), (parameter._post_accumulate_grad_hooks, _if_it_has_one):
        for key, hook in list((hooks or {}).items()):
            if getattr(hook, "func", None) is not guard:
                hooks[key] = partial(guard, hook)  # type: ignore[index]


def _if_given(hook: Callable, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else hook(gradient)


def _if_it_has_one(hook: Callable, parameter: Tensor) -> None:
    if parameter.grad is not None:
        hook(parameter)


def new_group_of_members(
    name: str, members: list[int], backend: str, store: dist.Store, timeout: timedelta
) -> dist.ProcessGroup:
    """A process group that only its members call for. `members` are global ranks, in the new group's order.

    `new_group` cannot do this. With `use_local_synchronization` it names the group after how many groups this rank
    is in, which may differ between members. And if the default group is bound to a device, it splits that group's
    NCCL communicator, for which all its ranks must call.
    """
    c10d: Any = dist.distributed_c10d
    world: Any = dist.group.WORLD
    bound = world.bound_device_id
    world.bound_device_id = None
    try:
        rank = members.index(world.rank())
        group, _ = c10d._new_process_group_helper(
            len(members), rank, members, dist.Backend(backend), store, name, timeout=timeout, group_desc="shardoffload"
        )
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {member: rank for rank, member in enumerate(members)}
    return group


def written_arguments(operation: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that an aten operation writes."""
    arguments = enumerate(operation._schema.arguments)
    return [(at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write]


def divert_muon(optimizer: Any, kind: type, step: Callable[[dict[str, Any], list], None]) -> None:
    """Muon leaves parameters of one kind to `step`, which gets a group and their (weight, gradient, momentum)."""
    alive: Any = weakref.proxy(optimizer)  # A cycle would keep a deleted optimizer's state in memory.

    def init_group(group: dict[str, Any], *others: list) -> bool:
        chosen: tuple[list, ...] = ([], [], [])
        for wanted, lists in (True, chosen), (False, others):
            parameters = [each for each in group["params"] if isinstance(each, kind) == wanted]
            _muon.Muon._init_group(alive, {"params": parameters}, *lists)
        step(group, list(zip(*chosen, strict=True)))
        return False  # "has complex parameters", which Muon has just refused

    optimizer._init_group = never_compile(init_group)


def divert_adam(optimizer: Any, kind: type, step: Callable[[Any], None]) -> None:
    """Adam leaves parameters of one kind to `step`, which gets the optimizer once, after the closure has run."""
    alive = weakref.ref(optimizer)  # A cycle would keep a deleted optimizer's state in memory.

    def init_group(group: dict[str, Any], *lists: list) -> bool:
        optimizer: Any = alive()
        if group is optimizer.param_groups[0]:
            step(optimizer)
        others = [each for each in group["params"] if not isinstance(each, kind)]
        return torch.optim.Adam._init_group(optimizer, group | {"params": others}, *lists)

    optimizer._init_group = never_compile(init_group)


def restore_adam(optimizer: Any) -> None:
    vars(optimizer).pop("_init_group", None)


LBFGS_FLATTENING_METHODS = ("_gather_flat_grad", "_add_grad", "_clone_param", "_set_param")


def replace_lbfgs_flattening(
    optimizer: Any,
    gather_gradients: Callable[[], Any],
    add_to_parameters: Callable[[Any, Any], None],
    clone_parameters: Callable[[], Any],
    set_parameters: Callable[[Any], None],
) -> bool:
    """LBFGS goes between its parameters and its vectors through these four alone. Returns whether it had its own."""
    had_its_own = LBFGS_FLATTENING_METHODS[0] not in vars(optimizer)
    replacements = (gather_gradients, add_to_parameters, clone_parameters, set_parameters)
    vars(optimizer).update(zip(LBFGS_FLATTENING_METHODS, replacements, strict=True))
    return had_its_own
