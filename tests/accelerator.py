"""A simulated GPU: tensors that hold CPU data, report another device, and keep CUDA's rules.

It borrows the name of torch's "lazy" device, which every build knows. Registering a backend
could not be undone, and would change ``torch.accelerator`` for all other tests.
"""

import functools
import sys
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

DEVICE = torch.device("lazy", 0)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm"}


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        if held.is_inference() != torch.is_inference_mode_enabled():  # a view keeps its kind
            with torch.inference_mode(held.is_inference()):
                return cls(held)
        if held._is_zerotensor():  # autograd's zeros, which have no memory
            held = torch.zeros(held.shape, dtype=held.dtype, device="cpu")
        layout = held.shape, held.stride(), held.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=DEVICE)
        torch._C._set_conj(self, held.is_conj())
        torch._C._set_neg(self, held.is_neg())
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("Cannot convert a device tensor to NumPy. Copy it to the CPU first.")
        return self.cpu().numpy(force=True)

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)


def _leaves(values):
    """Flatten arguments; torch's pytrees would take most of the time."""
    return [leaf for v in values for leaf in (v if isinstance(v, list | tuple) else (v,))]


def _map(change, kind, value):
    if isinstance(value, list | tuple):
        return type(value)([_map(change, kind, item) for item in value])
    return change(value) if isinstance(value, kind) else value


def _check(op, args, operands):
    """Raise where CUDA would, for an operation that involves the device."""
    name = op.overloadpacket.__name__
    if name in _COPIES or name.endswith("_like") or name.startswith("new_"):
        return
    if name in _PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
        raise RuntimeError(f"{op} has no kernel for {args[0].dtype} on the device.")
    weighted_count = name == "bincount" and len(args) > 1 and args[1] is not None
    if weighted_count and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{op} with weights is not deterministic on the device.")
    for operand in (args[0], *args[2:]) if name in _INDEXING else operands:
        if type(operand) is torch.Generator:
            raise RuntimeError(f"{op} on the device was given a CPU generator.")
        if isinstance(operand, torch.Tensor) and operand.is_cpu:
            takes_scalars = name in _INDEXING or "fill" in name or torch.Tag.pointwise in op.tags
            if operand.ndim or not takes_scalars or (name.endswith("_") and operand is args[0]):
                raise RuntimeError(f"{op} expected all tensors on the same device.")


def _run(op, args, kwargs):
    operands, target = _leaves((*args, *kwargs.values())), kwargs.get("device")
    inputs = {id(t.held): t for t in operands if type(t) is DeviceTensor}
    stays = target.type == DEVICE.type if target else bool(inputs)
    if not (inputs or stays):
        return op(*args, **kwargs)
    _check(op, args, operands)
    held, values = _map(lambda t: t.held, DeviceTensor, (args, [*kwargs.values()]))
    options = dict(zip(kwargs, values, strict=True)) | ({"device": "cpu"} if target else {})
    result = op(*held, **options)
    if not stays or (args and result is args[0]):  # a copy to the CPU
        return result
    if torch.Tag.inplace_view in op.tags:
        return return_and_correct_aliasing(op, args, kwargs, args[0])
    return _map(
        lambda t: inputs[id(t)] if id(t) in inputs else DeviceTensor(t), torch.Tensor, result
    )


@functools.cache
def _is_composite(op):
    return op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), _COMPOSITE
    )


class _Dispatch(TorchDispatchMode):
    """Sees factories too, which have no tensor to dispatch on."""

    _should_skip_dynamo = classmethod(lambda _: False)  # which would slow every call

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if _is_composite(op):  # in inference mode, operations such as `to` arrive whole
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs or {})
        return _run(op, args, kwargs or {})


@contextmanager
def simulated_gpu():
    """Give a device that works until the block ends."""
    if not hasattr(torch._C, "_set_only_lift_cpu_tensors"):
        pytest.skip("this torch cannot simulate a device")
    start_autocast, lifted = torch.autocast.__init__, torch._C._only_lift_cpu_tensors()

    def autocast(self, device_type, *args, **kwargs):
        start_autocast(self, device_type.replace(DEVICE.type, "cpu"), *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, _Dispatch():
        patch.setattr(torch.autocast, "__init__", autocast)
        patch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", id)
        torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor would bypass the dispatch
        try:
            yield DEVICE
        finally:
            torch._C._set_only_lift_cpu_tensors(lifted)
