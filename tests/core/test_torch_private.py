"""Pins what we rely on in torch's private interface, so that a new release fails here first."""

import copy
import gc
import importlib
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from shardoffload import torch_private
from tests.ranks import run_on_ranks


def test_backward_is_recognised_and_calls_back_at_its_end():
    seen, leaf = [], torch.ones(1, requires_grad=True)
    middle = leaf * 2
    middle.register_hook(lambda _: torch_private.call_when_backward_ends(lambda: seen.append("end")))
    leaf.register_hook(lambda _: seen.append(torch_private.in_backward()))
    middle.sum().backward()
    assert seen == [True, "end"]
    assert not torch_private.in_backward()


def test_a_failed_backward_drops_its_callback_uncalled():
    seen, leaf = [], torch.ones(1, requires_grad=True)

    def fail(_):
        def callback():
            seen.append("called")

        weakref.finalize(callback, seen.append, "dropped")
        torch_private.call_when_backward_ends(callback)
        del callback
        raise KeyError

    leaf.register_hook(fail)
    gc.disable()
    try:
        with pytest.raises(KeyError):
            (leaf * 2).sum().backward()
        assert seen == ["dropped"]
    finally:
        gc.enable()


def test_backward_says_which_leaves_it_will_reach():
    wanted, other, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    product = wanted * other
    nodes = [node for node, _ in product.grad_fn.next_functions]
    product.register_hook(lambda _: seen.extend(map(torch_private.will_run_in_this_backward, nodes)))
    product.sum().backward(inputs=[wanted])
    assert seen == [True, False]


def test_the_innermost_saved_tensor_hooks_can_be_read():
    assert torch_private.active_saved_tensor_hooks() is None
    with torch.autograd.graph.save_on_cpu(), torch.autograd.graph.saved_tensors_hooks(abs, print):
        assert torch_private.active_saved_tensor_hooks() == (abs, print)


def test_every_backward_can_be_wrapped(monkeypatch):
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)
    seen, leaf = [], torch.ones(1, requires_grad=True)

    def note(run, *args, **kwargs):
        seen.append((len(args[4]), kwargs["accumulate_grad"]))
        return run(*args, **kwargs)

    torch_private.wrap_backward(note)
    (leaf * 2).sum().backward()
    assert torch.autograd.grad((leaf * 3).sum(), leaf)[0] == 3
    assert seen == [(0, True), (1, False)]


def test_apply_can_be_wrapped_even_where_it_was_bound_earlier(monkeypatch):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, tensor: 2 * tensor)

    bound_earlier = Double.apply
    monkeypatch.setattr(torch.autograd.function._SingleLevelFunction, "apply", None)
    torch_private.wrap_function_apply(lambda function, tensor: torch_private.apply_function(function, tensor + 1))
    assert bound_earlier(torch.ones(1)) == 4


def test_operations_can_be_hidden_from_dispatch_modes():
    with FlopCounterMode(display=False) as counter:
        with torch_private.without_dispatch_modes():
            torch.ones(2, 2) @ torch.ones(2, 2)
        torch.ones(1, 1) @ torch.ones(1, 1)
    assert counter.get_total_flops() == 2


def test_files_can_be_hidden_from_the_compiler(tmp_path, monkeypatch):
    (file := tmp_path / "hidden.py").write_text("import torch\ndef traced(): return torch.compiler.is_compiling()")
    monkeypatch.syspath_prepend(tmp_path)
    traced = importlib.import_module("hidden").traced
    assert torch.compile(lambda x: x * traced(), backend="eager")(torch.ones(1)) == 1
    torch.compiler.reset()
    torch_private.hide_from_compiler([str(file)])
    assert torch.compile(lambda x: x * traced(), backend="eager")(torch.ones(1)) == 0


def test_a_tensor_can_share_another_ones_version():
    stamp, data = torch.empty(0), torch.ones(3)
    tensor = torch_private.sharing_version(stamp, data)
    torch.autograd.graph.increment_version(stamp)
    assert (torch_private.version(tensor), torch_private.version(data)) == (1, 0)
    assert tensor.data_ptr() == data.data_ptr()


def test_a_plain_tensor_can_stand_in_a_parameter_slot():
    layer = nn.Linear(1, 1, bias=False)
    torch_private.parameter_slots(layer)["weight"] = torch.full((1, 1), 3.0)
    assert layer(torch.ones(1)).item() == 3


def test_becoming_a_wrapper_keeps_identity_attributes_and_weak_references():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    parameter = nn.Parameter(torch.ones(2))
    parameter.note, reference = "kept", weakref.ref(parameter)
    like = torch.empty(3, 4, dtype=torch.float64)
    torch_private.become(parameter, torch_private.make_wrapper(Wrapper, like, like.device))
    assert type(reference()) is Wrapper
    assert (parameter.shape, parameter.dtype, parameter.note) == (like.shape, like.dtype, "kept")


def test_a_parameters_hooks_can_be_read():
    parameter = nn.Parameter(torch.ones(1))
    parameter.register_hook(abs)
    parameter.register_post_accumulate_grad_hook(print)
    assert torch_private.user_hooks(parameter) == ([abs], [print])


def test_schemas_name_what_an_operation_writes():
    assert torch_private.written_arguments(torch.ops.aten.add_.Tensor) == [(0, "self")]
    assert torch_private.written_arguments(torch.ops.aten.add.out) == [(3, "out")]


def test_profiling_is_noticed():
    assert not torch_private.profiling()
    with torch.profiler.profile():
        assert torch_private.profiling()


def test_function_transforms_are_noticed():
    assert not torch_private.in_func_transform()
    assert torch.vmap(lambda row: row * torch_private.in_func_transform())(torch.ones(1)).item() == 1


def test_a_backward_node_is_told_from_the_callbacks_after_it():
    seen, leaf = [], torch.ones(1, requires_grad=True)

    def note():
        seen.append(torch_private.in_backward_node())

    leaf.register_hook(lambda _: note() or torch_private.call_when_backward_ends(note))
    (leaf * 2).sum().backward()
    assert seen == [True, False]


def test_a_modules_parameter_slots_can_be_replaced():
    layer = nn.Linear(1, 1, bias=False)
    torch_private.set_parameter_slots(layer, {"weight": torch.full((1, 1), 3.0), "bias": None})
    assert layer(torch.ones(1)).item() == 3


def test_a_view_knows_its_base():
    base = torch.ones(2, 2)
    assert torch_private.viewed(base.T[0]) is torch_private.viewed(base) is base


def test_muon_can_be_made_to_leave_some_parameters_to_others():
    class Diverted(nn.Parameter):
        pass

    class LeftAloneByOurHook(torch.optim.Muon):
        pass

    ours, stock, seen = Diverted(torch.zeros(2, 3)), nn.Parameter(torch.zeros(2, 3)), []
    ours.grad = stock.grad = gradient = torch.arange(6.0).view(2, 3)
    optimizer = LeftAloneByOurHook([ours, stock], lr=0.5, momentum=0)
    torch_private.divert_muon(optimizer, Diverted, lambda group, diverted: seen.extend([group, *diverted]))
    optimizer.step()
    group, (weight, its_gradient, momentum) = seen
    assert weight is ours and its_gradient is gradient and momentum is optimizer.state[ours]["momentum_buffer"]
    assert not ours.any()
    update = torch_private.orthogonalize(gradient, group["ns_coefficients"], group["ns_steps"], group["eps"])
    assert torch.equal(stock, -torch_private.muon_learning_rate(0.5, None, stock.shape) * update.float())


def test_lbfgs_reaches_its_parameters_through_four_methods():
    weight = nn.Parameter(torch.ones(2))
    stand_in = torch.ones(2)
    optimizer = torch.optim.LBFGS([weight], line_search_fn="strong_wolfe")
    methods = (lambda: 2 * stand_in, lambda step, update: stand_in.add_(step * update), stand_in.clone, stand_in.copy_)
    assert all(hasattr(optimizer, name) for name in torch_private.LBFGS_FLATTENING_METHODS)
    assert torch_private.replace_lbfgs_flattening(optimizer, *methods)
    assert not torch_private.replace_lbfgs_flattening(optimizer, *methods)
    optimizer.step(lambda: stand_in.square().sum())
    torch.testing.assert_close(stand_in, torch.zeros(2))
    assert weight.tolist() == [1, 1] and weight._version == 0


def makes_a_group_of_members():
    if dist.get_rank() == 1:
        return None
    store = dist.group.WORLD.get_group_store()
    group = torch_private.new_group_of_members("two of three", [2, 0], "gloo", store, timedelta(seconds=60))
    value = torch.tensor(dist.get_rank())
    dist.broadcast(value, group=group, group_src=0)
    described = dist.get_rank(group), dist.get_process_group_ranks(group), value.item()
    dist.destroy_process_group(group)
    return described


def test_a_group_needs_only_its_members_and_keeps_their_order():
    assert run_on_ranks(3, makes_a_group_of_members) == [(1, [2, 0], 2), None, (0, [2, 0], 2)]


def test_flattening_joins_in_logical_order_and_copies_no_single_tensor():
    matrix = torch.arange(4).view(2, 2)
    assert torch_private.flatten_all([matrix.T, torch.tensor(9)]).tolist() == [0, 2, 1, 3, 9]
    assert torch_private.flatten_all([matrix]).data_ptr() == matrix.data_ptr()


def test_a_new_child_shows_in_the_slots_that_a_module_already_had():
    slots = torch_private.child_slots(parent := nn.Module())
    parent.child = nn.Identity()
    assert slots == {"child": parent.child}


def test_a_modules_call_can_be_wrapped_and_its_copies_are_not():
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, inputs, output: output + 1)
    torch_private.wrap_call(layer, lambda call, value: 2 * call(value))
    assert [each(1) for each in (layer, copy.copy(layer), copy.deepcopy(layer))] == [4, 2, 2]


def test_a_modules_registries_can_be_shared():
    first, second = nn.Module(), nn.Module()
    vars(second).update(torch_private.registries(first))
    first.child, first.weight = nn.Linear(1, 1, bias=False), nn.Parameter(torch.ones(1))
    first.register_buffer("kept", torch.ones(1))
    first.register_buffer("passing", torch.ones(1), persistent=False)
    assert list(second.state_dict()) == ["weight", "kept", "child.weight"]


def test_a_parameter_can_share_a_version_and_take_other_data():
    stamp, data = torch.empty(0), torch.ones(3)
    parameter = torch_private.parameter_sharing_version(nn.Parameter, stamp, data)
    torch.autograd.graph.increment_version(stamp)
    assert (torch_private.version(parameter), parameter.data_ptr()) == (1, data.data_ptr())


def test_tracing_is_noticed_outside_the_traced_code():
    seen = []
    torch.compile(torch.neg, backend=lambda graph, _: seen.append(torch_private.is_tracing()) or graph)(torch.ones(1))
    assert seen == [True] and not torch_private.is_tracing()


def test_the_tensors_on_a_storage_are_counted():
    tensor = torch.ones(4)
    assert torch_private.count_tensors_on_storage(tensor) == 1
    others = [tensor[1:], tensor.data]
    assert torch_private.count_tensors_on_storage(tensor) == 1 + len(others)


def test_adam_can_leave_some_parameters_to_another_step():
    class Special(torch.nn.Parameter):
        pass

    parameters = [Special(torch.ones(2)), torch.nn.Parameter(torch.ones(2))]
    optimizer = torch.optim.AdamW([{"params": [each]} for each in parameters])
    calls = []
    sum(parameters).sum().backward()
    with optimizer.register_step_pre_hook(lambda *_: torch_private.divert_adam(optimizer, Special, calls.append)):
        optimizer.step()
    assert calls == [optimizer] and [each in optimizer.state for each in parameters] == [False, True]
    torch_private.restore_adam(optimizer)
    optimizer.step()
    assert len(calls) == 1 and len(optimizer.state) == 2
