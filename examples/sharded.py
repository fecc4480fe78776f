"""An ordinary FSDP training job, of 6.4 billion parameters. It knows nothing of pytest-devmem."""

import os

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")

with torch.device("meta"):
    blocks = [
        torch.nn.TransformerEncoderLayer(4096, 32, 16384, dropout=0, batch_first=True)
        for _ in range(32)
    ]
model = torch.nn.Sequential(*blocks)
for module in (*blocks, model):
    fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
model.to_empty(device="cuda")
optimiser = torch.optim.AdamW(model.parameters(), fused=True)

for _ in range(100_000):
    model(torch.randn(1, 2048, 4096, device="cuda")).square().mean().backward()
    optimiser.step()
    optimiser.zero_grad()
