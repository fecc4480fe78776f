"""Jobs that transformers runs, on the emulator."""

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    MixtralConfig,
    Trainer,
    TrainingArguments,
)


def llama(vocabulary=64, width=32, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, **sizes, **settings)
    return AutoModelForCausalLM.from_config(config)


def padded(rows):
    words = torch.arange(rows * 8).view(rows, 8) % 50 + 3
    return {
        "input_ids": words,
        "attention_mask": (torch.arange(8) >= torch.arange(rows)[:, None] % 3).long(),
    }


def test_passed_a_trainer_learns_as_on_the_cpu(tmp_path):
    batch = padded(8)
    rows = [
        {"labels": batch["input_ids"][i], **{k: v[i] for k, v in batch.items()}} for i in range(8)
    ]

    def losses(**options):
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
        arguments = TrainingArguments(tmp_path, max_steps=6, learning_rate=0.01, **quiet, **options)
        trainer = Trainer(llama(), arguments, train_dataset=rows)
        trainer.train()
        assert trainer.model.device.type == ("cpu" if options.get("use_cpu") else "cuda")
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    found = losses(gradient_checkpointing=True)
    assert found == pytest.approx(losses(use_cpu=True), rel=1e-3)
    assert found[-1] < 0.8 * found[0]


def test_passed_a_mixture_of_experts():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = MixtralConfig(vocab_size=64, num_hidden_layers=1, num_key_value_heads=1, **sizes)
    model, words = AutoModelForCausalLM.from_config(config), padded(2)["input_ids"]
    expected = model(words, labels=words).loss.item()
    assert model.cuda()(words.cuda(), labels=words.cuda()).loss.item() == pytest.approx(expected)


def test_passed_checkpointing_saves_memory_in_a_large_model(devmem):
    with torch.device("cuda"):
        model, peaks, given = llama(2**16, 4096), [], padded(4096)
    for _ in range(2):
        with devmem.measure() as forward:
            model(**given, logits_to_keep=1)
        peaks.append(forward.peak)
        model.gradient_checkpointing_enable()
    assert peaks[1] < 0.7 * peaks[0]


@pytest.mark.parametrize("beams", [1, 3])
def test_passed_a_small_model_writes_the_cpus_tokens(beams):
    model, options = llama(), {"max_new_tokens": 6, "num_beams": beams, "pad_token_id": 0}
    expected = model.generate(**padded(3), **options)
    found = model.cuda().generate(**{k: v.cuda() for k, v in padded(3).items()}, **options)
    assert found.tolist() == expected.tolist()


@pytest.mark.devmem_trust_estimates
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"do_sample": True, "top_p": 0.9}], ids=str
)
@pytest.mark.parametrize("rows", [1, 3])
def test_passed_a_large_model_writes_the_tokens_asked_for(options, rows):
    """The token that ends a text is the very one that zeros would choose."""
    with torch.device("cuda"):
        _held, model, passes = torch.empty(2**28), llama(4096, 512, eos_token_id=0), []
    model.register_forward_hook(lambda *_: passes.append(1))
    given = {name: tensor.cuda() for name, tensor in padded(rows).items()}
    found = model.generate(**given, max_new_tokens=7, pad_token_id=1, **options)
    assert (len(passes), found.shape) == (7, (rows, 8 + 7))
