"""Models from transformers, peft and torchvision. Each test's name says how it must end."""

import accelerate
import peft
import pytest
import torch
import torchvision
import transformers

MiB, GiB = 2**20, 2**30


def llama():
    config = transformers.LlamaConfig(
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=8,
        vocab_size=1024,
    )
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(config)


def weights(model, *, trained=False):
    return sum(p.nbytes for p in model.parameters() if p.requires_grad or not trained)


def train(model):
    optimiser = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    tokens = torch.ones(8, 1024, dtype=torch.long, device="cuda")
    for _ in range(2):
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()


@pytest.mark.max_peak("2 GiB")
def test_passed_a_training_step(devmem):
    with devmem.measure() as step:
        model = llama()
        train(model)
    parts = dict(step.on("GPU:0").composition)
    assert parts["parameters"] == weights(model)
    assert parts["optimiser_state"] == 2 * weights(model)
    assert parts["activations"] > 4 * weights(model)


@pytest.mark.max_peak("2 GiB")
def test_skipped_checkpointing_asks_about_positions():  # says: the values with --devmem-emulate
    model = llama()
    model.gradient_checkpointing_enable()
    train(model)


@pytest.mark.max_peak("2 GiB")
def test_passed_lora(devmem):
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    with devmem.measure() as step:
        train(model)
    assert dict(step.on("GPU:0").composition)["optimiser_state"] == 2 * weights(model, trained=True)


@pytest.mark.max_peak("64 MiB", device="GPU:0")  # The weights alone take 16 MiB, four times over.
def test_failed_accelerate_picks_the_gpu():  # says: exceeds max_peak
    accelerator, model = accelerate.Accelerator(), torch.nn.Linear(2048, 2048)
    model, optimiser = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.backward(model(torch.ones(8, 2048, device=accelerator.device)).sum())
    optimiser.step()


def test_passed_a_resnet(devmem):
    with devmem.measure() as step:
        model = torchvision.models.resnet18().cuda()
        model(torch.ones(32, 3, 224, 224, device="cuda")).sum().backward()
    first_layer = 32 * 64 * 112 * 112 * 4
    assert weights(model) + 3 * first_layer < step.on("GPU:0").peak_low <= step.peak < 2 * GiB


def test_passed_an_extensions_kernel():
    boxes = [torch.ones(2, 4, device="cuda")]
    pooled = torchvision.ops.roi_align(torch.ones(1, 3, 32, 32, device="cuda"), boxes, 4)
    assert pooled.shape == (2, 3, 4, 4)
