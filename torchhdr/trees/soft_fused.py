"""Choosing the kernels that fuse :class:`SoftTrees` on a device, and joining them to autograd."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchhdr.core.compiled import can_run_compiled, can_run_triton
from torchhdr.core.dropout import DropoutMask
from torchhdr.trees import soft_cpu


def find_kernels(columns: Tensor, weight: Tensor) -> ModuleType | None:
    """Give the module whose ``forward`` and ``backward`` handle these, if there is one."""
    if can_run_compiled(columns):
        return soft_cpu if soft_cpu.suits(weight) else None
    if can_run_triton(columns):
        from torchhdr.trees import soft_cuda

        return soft_cuda if soft_cuda.suits(weight) else None
    return None


def leaves(kernels: ModuleType, mask: DropoutMask, *tensors: Tensor) -> Tensor:
    """Compute what :meth:`SoftTrees.forward` does, from the tensors that it names."""
    tensors = tuple(tensor.contiguous() for tensor in tensors)
    if not torch.is_grad_enabled():
        return _forward(kernels, mask, tensors)
    output: Tensor = _Leaves.apply(kernels, mask, *tensors)
    return output


def _forward(kernels: ModuleType, mask: DropoutMask, tensors: tuple[Tensor, ...]) -> Tensor:
    columns, slope = tensors[:2]
    output = slope.new_empty(*slope.shape, columns.shape[-1])
    kernels.forward(tensors, mask, output)
    return output


class _Leaves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, mask: DropoutMask, *tensors: Tensor) -> Tensor:
        output = _forward(kernels, mask, tensors)
        ctx.save_for_backward(*tensors, output)
        ctx.kernels, ctx.kept_share = kernels, 1.0 - mask.rate
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        grads = ctx.kernels.backward(
            ctx.saved_tensors, output_grad.contiguous(), ctx.kept_share, wanted[0]
        )
        return None, None, *grads, *[None] * (len(wanted) - len(grads))
