"""Grouped products in Triton, for GPUs on which PyTorch has no kernel for them. Nothing here waits for the device."""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
# Triton reads annotations as part of a kernel, so its tensors and strides have none.

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_kit.layers import NF4Weight

_ROWS, _COLUMNS, _DEPTH, _VALUES = 64, 64, 32, 1024  # of one program's tile


@triton.jit
def _product(
    x, matrices, ends, output, group_stride, input_stride, output_stride,
    groups: tl.constexpr, group_slots: tl.constexpr, inputs: tl.constexpr, outputs: tl.constexpr,
    tile_rows: tl.constexpr, tile_columns: tl.constexpr, depth: tl.constexpr,
):  # fmt: skip
    """Each group is cut into tiles of rows. A program finds the group of its own tile by counting them."""
    tile, slots = tl.program_id(0), tl.arange(0, group_slots)
    stops = tl.load(ends + slots, slots < groups, 0)
    starts = tl.load(ends + slots - 1, (slots > 0) & (slots < groups), 0)
    counts = (stops - starts + tile_rows - 1) // tile_rows
    after = tl.cumsum(counts, 0)
    is_own = (after - counts <= tile) & (tile < after)
    stop = tl.sum(tl.where(is_own, stops, 0), 0)
    if stop > 0:
        group = tl.sum(tl.where(is_own, slots, 0), 0).to(tl.int64)
        first = tl.sum(tl.where(is_own, starts + (tile - after + counts) * tile_rows, 0), 0)
        rows = (first + tl.arange(0, tile_rows)).to(tl.int64)[:, None]
        columns = (tl.program_id(1) * tile_columns + tl.arange(0, tile_columns))[None, :]
        total = tl.zeros((tile_rows, tile_columns), tl.float32)
        for start in range(0, inputs, depth):
            inner = start + tl.arange(0, depth)
            left = tl.load(x + rows * inputs + inner[None, :], (rows < stop) & (inner[None, :] < inputs), 0.0)
            place = matrices + group * group_stride + inner[:, None] * input_stride + columns * output_stride
            right = tl.load(place, (inner[:, None] < inputs) & (columns < outputs), 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        inside = (rows < stop) & (columns < outputs)
        tl.store(output + rows * outputs + columns, total.to(output.dtype.element_ty), inside)


@triton.jit
def _matrix_gradient(
    x, grad, ends, output,
    inputs: tl.constexpr, outputs: tl.constexpr, tile_columns: tl.constexpr, depth: tl.constexpr,
):  # fmt: skip
    """x' grad over one group's rows, which is zero if it has none."""
    group = tl.program_id(0)
    start, stop = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    across = (tl.program_id(1) * tile_columns + tl.arange(0, tile_columns))[:, None]
    columns = (tl.program_id(2) * tile_columns + tl.arange(0, tile_columns))[None, :]
    total = tl.zeros((tile_columns, tile_columns), tl.float32)
    while start < stop:
        rows = (start + tl.arange(0, depth)).to(tl.int64)
        left = tl.load(x + rows[None, :] * inputs + across, (rows[None, :] < stop) & (across < inputs), 0.0)
        right = tl.load(grad + rows[:, None] * outputs + columns, (rows[:, None] < stop) & (columns < outputs), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        start += depth
    place = output + (group.to(tl.int64) * inputs + across) * outputs + columns
    tl.store(place, total.to(output.dtype.element_ty), (across < inputs) & (columns < outputs))


@triton.jit
def _dequantize(packed, scales, code, ends, output, size: tl.constexpr, block: tl.constexpr, values: tl.constexpr):
    group = tl.program_id(1)
    if tl.load(ends + group) > tl.load(ends + group - 1, group > 0, 0):
        within = tl.program_id(0) * values + tl.arange(0, values)
        at, inside = group.to(tl.int64) * size + within, within < size
        pair = tl.load(packed + at // 2, inside, 0).to(tl.int32)
        digits = tl.where(at % 2 == 0, pair >> 4, pair & 15)  # the first of two values is in the high bits
        value = tl.load(code + digits) * tl.load(scales + at // block, inside, 0.0)
        tl.store(output + at, value.to(output.dtype.element_ty), inside)


def _multiply(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    groups, inputs, outputs = matrices.shape
    output = x.new_empty(len(x), outputs)
    grid = len(x) // _ROWS + min(groups, len(x)), triton.cdiv(outputs, _COLUMNS)  # enough, however the rows are shared
    sizes = groups, triton.next_power_of_2(groups), inputs, outputs, _ROWS, _COLUMNS, _DEPTH
    with torch.cuda.device_of(x):
        _product[grid](x.contiguous(), matrices, ends, output, *matrices.stride(), *sizes)
    return output


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x, matrices, ends)
        return _multiply(x, matrices, ends)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        x, matrices, ends = ctx.saved_tensors
        (groups, inputs, outputs), grad_matrices = matrices.shape, x.new_empty(matrices.shape)
        grid = groups, triton.cdiv(inputs, _COLUMNS), triton.cdiv(outputs, _COLUMNS)
        with torch.cuda.device_of(x):
            _matrix_gradient[grid](
                x.contiguous(), grad.contiguous(), ends, grad_matrices, inputs, outputs, _COLUMNS, _DEPTH
            )
        return _multiply(grad, matrices.mT, ends) if ctx.needs_input_grad[0] else None, grad_matrices, None


def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return _GroupedProduct.apply(x, matrices, ends)


def dequantize_chosen(weight: NF4Weight, dtype: torch.dtype, ends: Tensor) -> Tensor:
    output, size = torch.empty(weight.shape, dtype=dtype, device=weight.device), weight.shape[1:].numel()
    with torch.cuda.device_of(output):
        grid = triton.cdiv(size, _VALUES), len(ends)
        _dequantize[grid](weight.packed, weight.scales, weight.code(), ends, output, size, weight.block, _VALUES)
    return output
