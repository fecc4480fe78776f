"""PyTorch's ops and layers, with those whose workspaces cuBLAS, cuDNN and cuSOLVER decide."""

SETUP = """
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
f32, f16, bf16 = torch.float32, torch.float16, torch.bfloat16

def rand(*shape, dtype=f32):
    return torch.rand(shape, dtype=dtype, device="cuda")

def layer(module, shape, dtype=f32, channels_last=False):
    layout = {"memory_format": torch.channels_last} if channels_last else {}
    return module.to("cuda", dtype, **layout), rand(*shape, dtype=dtype).to(**layout)

def step(module, x):
    y = module(x.requires_grad_())
    (y[0] if isinstance(y, tuple) else y).sum().backward()

def train(module, x):
    step(module, x)
    torch.optim.AdamW(module.parameters()).step()

def attend(q, backend, causal):
    with sdpa_kernel(getattr(SDPBackend, backend)):
        step(lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=causal), q)
"""
_OPS = """
    x+1 x.sum() x.sum(0) x.softmax(1) x.cumsum(1) x.flatten().cumsum(0) x.sort() x.flatten().sort()
    x.topk(10) x@x x.half()@x.half() F.linear(x,x,x[0]) torch.cat([x,x]) F.layer_norm(x,[1024])
    torch.fft.fft(x) torch.fft.rfft2(x) torch.fft.fft(x[:,:1009]) torch.linalg.qr(x)
    torch.linalg.inv_ex(x) torch.linalg.eigh(x) torch.linalg.svd(x)""".split()
_CONVOLUTIONS = {
    "Conv2d(3, 64, 7, 2, 3)": (32, 3, 224, 224),
    "Conv2d(64, 64, 3, padding=1)": (32, 64, 56, 56),
    "Conv2d(256, 64, 1)": (32, 256, 56, 56),
    "Conv2d(512, 512, 3, padding=1)": (8, 512, 7, 7),
    "Conv2d(128, 128, 3, groups=128)": (16, 128, 64, 64),
    "Conv2d(32, 32, 5, dilation=2)": (1, 32, 512, 512),
    "ConvTranspose2d(128, 64, 4, 2, 1)": (16, 128, 32, 32),
    "BatchNorm2d(64)": (32, 64, 56, 56),
}
_LAYERS = {
    "Conv1d(64, 128, 9)": (16, 64, 4096),
    "Conv3d(16, 32, 3)": (2, 16, 64, 64, 64),
    "LSTM(256, 256, 2)": (128, 32, 256),
    "GRU(256, 512)": (128, 32, 256),
    "Linear(1024, 4096)": (512, 1024),
    "TransformerEncoderLayer(512, 8, batch_first=True)": (8, 512, 512),
}
QUERIES = [
    *(f"x = rand(1024, 1024); {op}" for op in _OPS),
    *(
        f"m, x = layer(nn.{module}, {shape}, {dtype}, channels_last={last}); step(m, x)"
        for module, shape in _CONVOLUTIONS.items()
        for dtype in ("f32", "bf16")
        for last in (False, True)
    ),
    *(
        f"m, x = layer(nn.{module}, {shape}, {dtype}); train(m, x)"
        for module, shape in _LAYERS.items()
        for dtype in ("f32", "f16")
    ),
    *(
        f"q = rand(*{shape}, dtype=bf16); attend(q, {backend!r}, causal={causal})"
        for shape in ((8, 8, 512, 64), (1, 32, 4096, 128), (2, 12, 1000, 64))
        for backend in ("MATH", "EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION")
        for causal in (False, True)
    ),
]
