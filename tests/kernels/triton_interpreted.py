"""Runs the Triton kernels in Triton's interpreter, or with `compile` builds them for each generation of GPU."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from lora_kit.builtin.kernels import grouped, grouped_triton

CPU = torch.device("cpu")


def interpret():
    for dtype in (torch.float32, torch.float16):  # the interpreter is wrong in bfloat16
        kernel = grouped.triton_kernel(CPU, dtype)
        assert (problem := grouped.try_kernel(kernel, CPU, dtype, quantized=True)) is None, problem
    for sizes, inputs, outputs in (([64, 128, 1], 8, 5), ([0, 0, 0, 0, 1], 33, 65), ([1] * 6 + [0], 5, 8)):
        torch.manual_seed(0)
        given = (
            torch.randn(sum(sizes), inputs).requires_grad_(),
            torch.randn(len(sizes), inputs, outputs).requires_grad_(),
        )
        ours = grouped_triton.grouped_product(*given, torch.tensor(sizes).cumsum(0).int())
        wanted = torch.cat([rows @ matrix for rows, matrix in zip(given[0].split(sizes), given[1], strict=True)])
        results = ([each, *torch.autograd.grad(each, given, wanted.detach().sin())] for each in (ours, wanted))
        torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def build():
    types = {"ends": "*i32", "packed": "*u8", "scales": "*fp32", "code": "*fp32"}
    sizes = {"groups": 256, "group_slots": 256, "inputs": 2048, "outputs": 512, "size": 1 << 20, "block": 64}
    sizes |= {"tile_rows": 64, "tile_columns": 64, "depth": 32, "values": 1024}
    for interpreted in (grouped_triton._product, grouped_triton._matrix_gradient, grouped_triton._dequantize):
        kernel = interpreted if isinstance(interpreted, JITFunction) else JITFunction(interpreted.fn)
        constants = {name: sizes[name] for name in kernel.arg_names if name in sizes}
        signature = {name: types.get(name, "i32" if "stride" in name else "*bf16") for name in kernel.arg_names}
        source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        for capability in (80, 89, 120):
            assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]


if __name__ == "__main__":
    build() if sys.argv[1:] == ["compile"] else interpret()
