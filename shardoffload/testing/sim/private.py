"""The private torch calls that the device type rests on. The tests in tests/simulation use each one."""

import ctypes
import warnings
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils import _python_dispatch, backend_registration

Operator = Any  # one overload, such as torch.ops.aten.add.Tensor

_C: Any = torch._C
_KEY = _C.DispatchKey
_CPU = _C.DispatchKeySet(_KEY.CPU)
_ABOVE_THE_BACKEND = reduce(
    lambda keys, key: keys.add(key),
    (_KEY.AutogradOther, _KEY.ADInplaceOrView, _KEY.AutocastCPU, _KEY.AutocastPrivateUse1),
    _C.DispatchKeySet(_KEY.AutogradFunctionality),
)

DEVICE_TYPE = _C._autograd.DeviceType.PrivateUse1
TorchDispatchMode: Any = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
without_torch_function = _C.DisableTorchFunction
fused_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
negated_view = torch.ops.aten._neg_view
storage_at = _C._construct_storage_from_data_pointer  # (address, device, nbytes). It does not own the memory.


def never_trace(function: Callable) -> Callable:
    """Keeps torch.compile out of a function that C++ calls, and out of all that it calls, at no cost per call."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def as_kernel(function: Callable) -> Callable:
    """Wraps a function so that, like C++ code, its own torch calls meet no autograd, autocast or function mode."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with without_torch_function(), _C._ExcludeDispatchKeyGuard(_ABOVE_THE_BACKEND):
            return function(*args, **kwargs)

    return never_trace(kernel)


def without_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_KEY.AutocastPrivateUse1))


@cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")  # Its registrations last as long as it does.


def register(name: str, function: Callable, key: str = "PrivateUse1") -> None:
    """Makes `function` the kernel of an operator, such as "aten::add.Tensor", in place of any that it has."""
    namespace, _, overload = name.partition("::")
    with warnings.catch_warnings(action="ignore"):
        _library(namespace).impl(overload, function, key, allow_override=True)


def skip_key_by_default(key: str) -> None:
    _library("_").fallback(torch.library.fallthrough_kernel, key)


def operators_with_kernel(key: str, namespace: str = "aten") -> list[str]:
    return [name for name in _C._dispatch_get_registrations_for_dispatch_key(key) if name.startswith(f"{namespace}::")]


def operator(name: str) -> Operator:
    namespace, _, qualified = name.partition("::")
    packet, _, overload = qualified.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def callable_of(op: Operator) -> Callable:
    """The operator without the Python frame that its class puts around each call."""
    return op._op


def schema(op: Operator) -> Any:
    return op._schema


def takes_numbers_as_tensors(op: Operator) -> bool:
    return _C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)


def cpu_kernel(op: Operator) -> Callable:
    """The CPU's kernel itself, for operators that change only metadata and so work on any device's tensors."""
    redispatch = op._handle.redispatch_boxed
    return never_trace(lambda *args, **kwargs: redispatch(_CPU, *args, **kwargs))


def decompose(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """Runs the C++ code that defines an operator by other operators."""
    return op._op_dk(_KEY.CompositeImplicitAutograd, *args, **kwargs)


set_storage = cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)  # (tensor, storage, offset, shape, stride)


def blank_tensor(dtype: torch.dtype) -> Tensor:
    """A tensor of the device type with no elements and no memory."""
    return _C._acc.create_empty_tensor((0,), dtype)


def is_plain_leaf(tensor: Tensor) -> bool:
    return tensor.is_leaf and not tensor._is_view()


def cpu_would_fuse_attention(tensors: Sequence[Tensor | None], *args: Any, **kwargs: Any) -> bool:
    """Asks the CPU about unwritten tensors of the same geometry. The given ones may be the compiler's fakes."""

    def concrete(sizes: Sequence[Any]) -> list[int]:
        return [each if isinstance(each, int) else each.node.hint for each in sizes]

    def stand_in(tensor: Tensor) -> Tensor:
        blank = torch.empty_strided(concrete(tensor.shape), concrete(tensor.stride()), dtype=tensor.dtype, device="cpu")
        return blank.requires_grad_(tensor.requires_grad)

    with _C._DisableTorchDispatch():
        stand_ins = [None if each is None else stand_in(each) for each in tensors]
        return torch.ops.aten._fused_sdp_choice(*stand_ins, *args, **kwargs) == SDPBackend.FLASH_ATTENTION.value


def process_group(boxed: Any) -> Any:
    return dist.ProcessGroup.unbox(boxed)


def wait_for(boxed_work: Any) -> None:
    dist.Work.unbox(boxed_work).wait()


def finished_work(tensors: list[Tensor]) -> Any:
    """What a c10d operator returns for a collective that is over, and whose results are `tensors`."""
    future: torch.futures.Future = torch.futures.Future()
    future.set_result(tensors)
    return _C._distributed_c10d._create_work_from_future(future).boxed()


def used_parameter_map(model: torch.nn.parallel.DistributedDataParallel) -> Tensor | None:
    """The flags that DistributedDataParallel all-reduces to find unused parameters, if it looks for them."""
    return model.reducer._get_local_used_map()


def wrap_autograd_engine(wrapper: Callable[[Any], Any]) -> None:
    variable: Any = torch.autograd.Variable
    variable._execution_engine = wrapper(variable._execution_engine)


def register_backend(name: str, module: Any, on_lost_error: Callable[[BaseException], None]) -> None:
    """Names the PrivateUse1 backend, and makes `module` its counterpart of torch.cuda.

    When a hook raises in backward, C++ asks the device guard for its type while Python's error is still pending. A
    Python function cannot return in that state, and torch would abort the process. So the guard takes the error out of
    the way, and gives it to `on_lost_error`.
    """
    raise_pending_error = ctypes.pythonapi.PyErr_Occurred  # ctypes raises whatever is pending after such a call.

    class Guard(_C._acc.DeviceGuard):
        @never_trace
        def type_(self) -> Any:
            try:
                raise_pending_error()
            except BaseException as error:
                on_lost_error(error)
            return DEVICE_TYPE

    backend_registration._setup_privateuseone_for_python_backend(name, module, device_guard=Guard())
