"""LoRA adapters with random values, made and saved by peft."""

import copy

import peft
import torch


def adapted(module, seed=0, **settings):
    """A copy of the module under peft. Every trainable tensor is moved, since peft starts from no change."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = peft.LoraConfig(**{"r": 4, "task_type": "CAUSAL_LM"} | settings)
        model = peft.get_peft_model(copy.deepcopy(module), config).eval()
        for parameter in model.parameters():
            parameter.data += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    return model.requires_grad_(False)


def saved(module, folder, **settings):
    adapted(module, **settings).save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


def three_adapters(module, folder):
    """Of different ranks, targets and scalings."""
    return {
        "attention": saved(module, folder / "a", seed=1, r=2, target_modules=["q_proj", "v_proj"], lora_alpha=16),
        "all": saved(module, folder / "b", seed=2, r=8, target_modules="all-linear", use_rslora=True),
        "closing": saved(
            module, folder / "c", seed=3, target_modules=["o_proj", "down_proj"], rank_pattern={"down_proj": 3}
        ),
    }


def with_peft(module, folders):
    """peft's own model of all the adapters, which takes `adapter_names`."""
    (first, folder), *others = folders.items()
    model = peft.PeftModel.from_pretrained(copy.deepcopy(module), folder, adapter_name=first)
    for name, folder in others:
        model.load_adapter(folder, adapter_name=name)
    return model.eval()
