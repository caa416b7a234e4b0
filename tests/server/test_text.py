"""Text on its way in and out: templates, characters that span tokens, and stop strings."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from tests.models import CHAT_TEMPLATE, byte_tokenizer
from tests.server.harness import HELLO


def sentencepiece_tokenizer():
    """Built as Llama 2's is: it adds BOS, and decoding drops the first space."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁▁", *"Hidefxuser:\n", "▁x", *(f"<0x{byte:02X}>" for byte in "🙂".encode())]
    vocabulary = {piece: id for id, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "x"), ("▁", "▁")], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **names)


def chunks_by_route(client, **options):
    native = client.events("/generate_stream", inputs="Hi", parameters=options)
    completion = client.events("/v1/completions", prompt="Hi", max_tokens=50, **options)[:-1]
    chat = client.events("/v1/chat/completions", messages=HELLO, **options)[:-1]
    return (
        [event["token"]["text"] for event in native if not event["token"]["special"]],
        [text for event in completion if (text := event["choices"][0]["text"])],
        [text for event in chat if (text := event["choices"][0]["delta"].get("content"))],
    )


def test_bos_is_not_doubled_when_the_template_and_the_tokenizer_both_add_it(serve):
    tokenizer = sentencepiece_tokenizer()
    client = serve(tokenizer)
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert expected.count(1) == 1 and tokenizer.encode("Hi")[0] == 1
    assert [token["id"] for token in client.json("/chat_tokenize", messages=HELLO)["tokenize_response"]] == expected
    reply = client.json("/v1/chat/completions", messages=HELLO, max_tokens=1, logprobs=True)
    assert reply["usage"]["prompt_tokens"] == len(expected)
    (same,) = client.complete(expected, max_tokens=1, logprobs=0)
    logprob = reply["choices"][0]["logprobs"]["content"][0]["logprob"]
    assert logprob == pytest.approx(same["logprobs"]["token_logprobs"][0], abs=1e-5)


def test_an_emoji_that_arrives_a_byte_at_a_time_is_sent_whole(client, say):
    say("a🙂\u2028b")
    for chunks in chunks_by_route(client):
        assert [chunk for chunk in chunks if chunk] == ["a", "🙂", "\u2028", "b"]
    assert client.generate()["generated_text"] == client.chat()["message"]["content"] == "a🙂\u2028b"
    tokens = client.chat(logprobs=True)["logprobs"]["content"]
    assert bytes(byte for token in tokens for byte in token["bytes"]) == "a🙂\u2028b".encode()


def test_a_sentencepiece_continuation_keeps_its_leading_spaces(serve, say):
    tokenizer = sentencepiece_tokenizer()
    client = serve(tokenizer)
    say(tokenizer.convert_tokens_to_ids(["▁▁", "▁x", "▁", *(f"<0x{byte:02X}>" for byte in "🙂".encode()), "▁x"]))
    assert ["".join(chunks) for chunks in chunks_by_route(client)] == ["   x 🙂 x"] * 3
    (choice,) = client.complete(logprobs=0)
    assert choice["text"] == "   x 🙂 x"
    assert choice["logprobs"]["tokens"][:4] == ["  ", " x", " ", "bytes:\\xf0"]


def test_a_possible_stop_string_is_held_back_and_then_dropped_or_released(serve, say):
    tokenizer = byte_tokenizer()
    # Added tokens would lie past the model's vocabulary, so three bytes that no text has are renamed.
    definition = tokenizer.backend_tokenizer.to_str()
    for unused, piece in {'"þ"': '"ND"', '"ÿ"': '"ING"', '"ý"': '"!?"'}.items():
        definition = definition.replace(unused, piece)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(definition), chat_template=CHAT_TEMPLATE, eos_token="<|im_end|>"
    )
    client = serve(tokenizer)

    say(tokenizer.convert_tokens_to_ids(["a", "E", "ND", "!", "b"]))
    assert chunks_by_route(client, stop=["END!"]) == (["a", "E", "ND", "!"], ["a"], ["a"])
    assert client.chat(stop="END!")["finish_reason"] == "stop"
    say(tokenizer.convert_tokens_to_ids(["a", "E", "ND", "ING", "E"]))
    assert chunks_by_route(client, stop=["END!"])[1:] == (["a", "ENDING", "E"],) * 2
    say(tokenizer.convert_tokens_to_ids(["a", "E", "ND", "!?", "b"]))
    reply = client.generate(stop=["END!"], details=True)
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == ("aEND!", "stop_sequence")


def test_a_model_without_a_chat_template_refuses_chat_alone(serve):
    client = serve(byte_tokenizer(chat_template=None))
    response = client.post("/v1/chat/completions", messages=HELLO)
    assert (response.status_code, response.json()["error"]["code"]) == (422, "template_error")
    assert "no chat template" in response.json()["error"]["message"]
    assert client.generate(max_new_tokens=2) and client.complete(max_tokens=2)


def test_text_parts_are_joined(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]}]
    assert client.json("/chat_tokenize", messages=parts) == client.json("/chat_tokenize", messages=HELLO)


def test_tokenize_places_each_token_in_the_text(client):
    tokens = client.json("/tokenize", inputs="a<|im_end|>bc", parameters={"truncate": 3})
    ids = byte_tokenizer().encode("<|im_end|>bc")
    assert [tuple(x.values()) for x in tokens] == list(zip(ids, ["<|im_end|>", "b", "c"], [1, 11, 12], [11, 12, 13]))


def test_one_tokenizer_serves_several_threads(serve):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(4)  # which transformers switches off by writing to the tokenizer
    client = serve(tokenizer, validation_workers=8)
    texts = [f"{i} " * 1000 for i in range(32)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda text: client.json("/tokenize", inputs=text), texts))
    assert ["".join(token["text"] for token in reply) for reply in replies] == texts
