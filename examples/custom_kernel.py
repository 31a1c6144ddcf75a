"""Have a Triton kernel of your own warmed, cached, bundled and frozen. Needs no GPU.

    python examples/custom_kernel.py

It runs three steps, each in a new process, as they would run on three machines:

    build   cross-compiles the kernel's variants for an RTX 5090. The cache is then bundled.
    serve   starts from that bundle, and makes calls under `freeze`. Nothing may compile.
    check   compares the kernel's values with torch's, in Triton's interpreter.
"""

import os
import subprocess
import sys
import tempfile

import torch
import triton
import triton.language as tl

import glowplug as gp
from glowplug.extend import Kernel, launch
from glowplug.testing import use_interpreter

TARGET = "rtx5090"


@triton.jit
def softcap(x_ptr, out_ptr, size: tl.int32, cap: tl.float32, BLOCK: tl.constexpr):
    """out = cap * tanh(x / cap)"""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    in_bounds = offsets < size
    x = tl.load(x_ptr + offsets, mask=in_bounds, other=0).to(tl.float32)
    tanh = 2 * tl.sigmoid(2 * x / cap) - 1
    tl.store(out_ptr + offsets, (cap * tanh).to(out_ptr.dtype.element_ty), mask=in_bounds)


# The closed set of variants: a dtype for each pointer, and a value for each constexpr.
SOFTCAP = Kernel(softcap)
SMALL = SOFTCAP.binary(x_ptr=torch.bfloat16, out_ptr=torch.bfloat16, BLOCK=256, warps=2)
LARGE = SOFTCAP.binary(x_ptr=torch.bfloat16, out_ptr=torch.bfloat16, BLOCK=4096, warps=8)


class Softcap(torch.nn.Module):
    # `gp.warm_up` finds the kernels of every submodule here.
    glowplug_kernels = (SOFTCAP,)

    def __init__(self, cap):
        super().__init__()
        self.cap = cap

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        variant = SMALL if x.numel() < 2**16 else LARGE
        grid = (triton.cdiv(x.numel(), variant.constants["BLOCK"]),)
        launch(variant, grid, x, out, x.numel(), self.cap)
        return out


def build():
    report = gp.warm_up(Softcap(30.0), target=TARGET)
    print(f"build: {report.compiled} compiled, {report.cached} cached")


def serve():
    # On a server, leave out `offline` and use CUDA tensors.
    with gp.offline(TARGET):
        model = Softcap(30.0)
        report = gp.warm_up(model)
        with gp.freeze():
            for tokens in 1, 7, 64, 8192:
                model(torch.empty(tokens, 1000, dtype=torch.bfloat16, device="meta"))
    print(f"serve: {report.compiled} compiled, {report.cached} cached, and no late compile")


def check():
    use_interpreter(TARGET)
    for size in 1000, 70_000:
        x = (40 * torch.randn(size)).to(torch.bfloat16)
        expected = 30 * torch.tanh(x.float() / 30)
        torch.testing.assert_close(Softcap(30.0)(x).float(), expected, rtol=1e-2, atol=1e-2)
    print("check: both variants match torch")


def python(*arguments, **variables):
    subprocess.run([sys.executable, *arguments], env={**os.environ, **variables}, check=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        bundle = os.path.join(folder, "softcap.zip")
        builder = {"GLOWPLUG_CACHE_DIR": os.path.join(folder, "builder")}
        server = {"GLOWPLUG_CACHE_DIR": os.path.join(folder, "server")}
        python(__file__, "build", **builder)
        python("-m", "glowplug", "cache", "export", bundle, **builder)
        python("-m", "glowplug", "cache", "import", bundle, **server)
        python(__file__, "serve", **server)
        python(__file__, "check", TRITON_INTERPRET="1")


if __name__ == "__main__":
    steps = {"build": build, "serve": serve, "check": check}
    if len(sys.argv) > 1:
        steps[sys.argv[1]]()
    else:
        main()
