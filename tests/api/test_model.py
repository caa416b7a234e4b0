"""The model object behaves as transformers' does, or says that it cannot."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers

import optimum_tpu
from optimum_tpu import AutoModelForCausalLM, DeviceError, InvalidInputError, UnsupportedError, pipeline
from optimum_tpu.api.model import Model
from tests.models import SMALL_LIMITS, logit_error, padded, prompts, reference, small_config


@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_and_loss_of_a_padded_batch(model, llama, side):
    rows = prompts(3, 12)
    batch = padded(rows, side=side)
    output = model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100))
    solos = [llama(torch.tensor([row]), labels=torch.tensor([row])) for row in rows]
    torch.testing.assert_close(output.logits[batch["attention_mask"] == 1], torch.cat([x.logits[0] for x in solos]))
    torch.testing.assert_close(output.loss, (solos[0].loss * 2 + solos[1].loss * 11) / 13)
    with pytest.raises(UnsupportedError, match="no gradients"):
        output.loss.backward()


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_a_hand_written_loop_works_under_either_name_and_holds_no_page(model, llama, name):
    ids = torch.tensor(prompts(14))
    output = model(ids, use_cache=True)
    for _ in range(5):
        ids = torch.cat([ids, output.logits[:, -1:].argmax(2)], 1)
        output = model(ids[:, -1:], **{name: getattr(output, name)})
    assert torch.equal(ids, llama.generate(ids[:, :14], max_new_tokens=5))
    assert model._loaded.engine.stats().used_pages == 0


@pytest.mark.parametrize("method", ["save_pretrained", "push_to_hub", "state_dict", "resize_token_embeddings", "train"])
def test_inherited_methods_that_would_lie_are_refused(model, method):
    with pytest.raises(UnsupportedError, match=method):
        getattr(model, method)("anywhere")


def test_a_model_cards_snippet_runs_unchanged(chat_checkpoint, runtime):
    tokenizer = optimum_tpu.AutoTokenizer.from_pretrained(chat_checkpoint)
    card = {"device_map": "auto", "torch_dtype": "auto", "attn_implementation": "flash_attention_2"}
    model = optimum_tpu.LlamaForCausalLM.from_pretrained(chat_checkpoint, runtime=runtime, **card, **SMALL_LIMITS)
    module = transformers.LlamaForCausalLM.from_pretrained(chat_checkpoint)
    assert isinstance(model, Model) and model.to("cuda").eval() is model
    assert (model.dtype, model.num_parameters()) == (module.dtype, module.num_parameters())
    chat = [{"role": "user", "content": "Hi"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
    assert torch.equal(model.generate(**inputs, max_new_tokens=5), module.generate(**inputs, max_new_tokens=5))


def test_the_pipeline_takes_strings_lists_chats_and_iterators(chat_checkpoint, runtime):
    ours = pipeline("text-generation", model=str(chat_checkpoint), device_map="auto", runtime=runtime, **SMALL_LIMITS)
    theirs = transformers.pipeline("text-generation", model=str(chat_checkpoint), device="cpu")
    settings = {"max_new_tokens": 4, "do_sample": False}
    for inputs in ("One", ["One", "and another"], [{"role": "user", "content": "Hi"}]):
        assert ours(inputs, batch_size=2, **settings) == theirs(inputs, batch_size=2, **settings)
    again = pipeline(model=ours.model, max_new_tokens=4)
    assert list(again((text for text in "ab"), do_sample=False)) == theirs(["a", "b"], **settings)
    with pytest.raises(UnsupportedError, match="fill-mask"):
        pipeline("fill-mask", model=ours.model)


def test_other_model_classes_pass_through_with_a_notice(caplog):
    assert optimum_tpu.AutoModelForMaskedLM is transformers.AutoModelForMaskedLM
    assert "AutoModelForMaskedLM is transformers' own class and is not accelerated" in caplog.text


@pytest.mark.parametrize(
    ("keywords", "error", "named"),
    [
        ({"load_in_8bit": True}, UnsupportedError, 'quantize="int8"'),
        ({"quantization_config": {"load_in_4bit": True}}, UnsupportedError, 'quantize="int8"'),
        ({"tensor_paralel": 2}, InvalidInputError, "tensor_paralel"),
        ({"dtype": torch.int8}, InvalidInputError, "dtype"),
        ({"max_total_tokens": 5000}, InvalidInputError, "limit is 1024"),
        ({"tensor_parallel": 999}, DeviceError, "999"),
        ({"cache_tokens": 10**12}, DeviceError, "does not fit"),
    ],
)
def test_a_bad_load_option_is_refused_by_name(chat_checkpoint, runtime, keywords, error, named):
    with pytest.raises(error, match=named):
        AutoModelForCausalLM.from_pretrained(chat_checkpoint, runtime=runtime, **keywords)


def test_from_model_keeps_edits_and_leaves_the_module_as_it_was(accelerate):
    module = reference("llama").train()
    module.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    before = copy.deepcopy(module.state_dict())
    config = module.config.to_dict()
    model = accelerate(module)
    assert module.training and module.config.to_dict() == config and module.config._attn_implementation == "eager"
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    frozen = copy.deepcopy(module).eval()
    for parameter in module.parameters():
        parameter.zero_()  # as further training would change them
    assert logit_error(model, frozen) < 1e-5


@pytest.mark.long
def test_random_weights_follow_the_seed_and_not_the_devices(runtime, need_devices):
    need_devices(4)

    def logits(seed, devices):
        torch.manual_seed(seed)
        options = SMALL_LIMITS | {"runtime": runtime, "tensor_parallel": devices}
        return AutoModelForCausalLM.from_config(small_config("llama", layers=1), **options)(
            torch.tensor(prompts(8))
        ).logits

    whole = logits(0, 1)
    torch.testing.assert_close(logits(0, 4), whole)
    assert whole.std() == pytest.approx(0.02 * 64**0.5, rel=0.1) and not torch.allclose(logits(1, 1), whole)


@pytest.mark.long
def test_each_device_holds_its_share(accelerate, runtime):
    if runtime != "jax":
        pytest.skip("reads JAX's shards")
    module = reference(
        "llama", layers=1, hidden_size=128, num_attention_heads=8, num_key_value_heads=8, vocab_size=1024
    )
    models = [accelerate(module, tensor_parallel=devices) for devices in (1, 8)]
    held = []
    for model in models:
        model(torch.tensor(prompts(8)))
        arrays = model._loaded.engine.executor.programs.arrays
        for kind in ("weight", "cache"):
            shards = [x.addressable_shards for name, x in arrays.items() if name.startswith(kind)]
            held.append([sum(shard.data.nbytes for shard in own) for own in zip(*shards)])
    (weights,), (cache,), weight_shares, cache_shares = held
    assert weight_shares == pytest.approx([weights / 8] * 8, rel=0.02) and cache_shares == [cache / 8] * 8


def test_importing_the_package_and_asking_for_help_load_no_framework():
    code = "import sys; from optimum_tpu.cli import build_parser; build_parser().format_help(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "optimum_tpu.cli.generate" in modules and not {"torch", "jax", "transformers", "fastapi"} & set(modules)
