"""One request means the same through the server, in a batch job and in the commands."""

import io
import json
import logging
import math
import os
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import GenerationConfig

from optimum_tpu.batch import run_batch
from optimum_tpu.cli import main
from optimum_tpu.engine.request import Request
from tests.models import byte_tokenizer
from tests.server.harness import HELLO

(A,) = byte_tokenizer().encode("a")
EOS = byte_tokenizer().eos_token_id
GREEDY = GenerationConfig(eos_token_id=EOS)
SAMPLES = GenerationConfig(eos_token_id=EOS, do_sample=True, temperature=0.7, top_k=9, repetition_penalty=1.2)
LETTERS = dict.fromkeys(byte_tokenizer().encode("abc"), 99)
AT_ONCE = 10  # seconds, on a busy machine; the step that is held lasts far longer

BODIES = [
    {},
    {"top_p": 1.0},
    {"top_k": 0},
    {"top_k": -1},
    {"min_p": 0.0},
    {"top_k": 5},
    {"top_k": 10**400},
    {"top_p": 0.8},
    {"min_p": 0.2},
    {"temperature": 0, "top_k": 5},
    {"temperature": 1.5},
    {"temperature": 1.5, "top_k": -1},
    {"repetition_penalty": 0.2},
    {"frequency_penalty": -2},
    {"presence_penalty": -2},
    {"logit_bias": {EOS: 100}},
    {"logit_bias": {EOS: 100}, "min_tokens": 3},
    {"logit_bias": LETTERS, "temperature": 1, "stop": ["ab", "cc"]},
    {"logit_bias": LETTERS, "temperature": 1, "stop": "a", "min_tokens": 4},
    {"stop": "[]"},
    {"top_p": 2},
    {"logit_bias": {259: 1}},
    {"max_tokens": 9999},
]
CONVERSATION = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *HELLO]


@pytest.fixture
def use_checkpoint(loaded, monkeypatch):
    """Jobs and commands get the engine that is already compiled, with this generation config, and leave it open."""

    def use(generation_config):
        checkpoint = replace(loaded, generation_config=generation_config)
        monkeypatch.setattr("optimum_tpu.text.model.load_pretrained", lambda *_: checkpoint)

    use(GREEDY)
    monkeypatch.setattr(loaded.engine, "close", lambda: None)
    return use


@pytest.fixture
def job(use_checkpoint, chat_checkpoint, tmp_path):
    """Runs the rows as a file of JSON Lines, and returns their results in order."""

    def run(*rows):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return sorted(run_batch(chat_checkpoint, path), key=lambda result: result["row"])

    return run


@pytest.fixture
def command(use_checkpoint, chat_checkpoint, capsys, monkeypatch):
    """Runs a command with one line on stdin. Returns its exit status and its stdout."""

    def run(*arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
        status = main([*arguments, "--model-id", str(chat_checkpoint)])
        return status, capsys.readouterr().out

    return run


def served(client, path, body):
    """Returns the server's reply as a batch job's result, or None for a refusal."""
    response = client.post(path, **body)
    if response.status_code in (400, 422):
        return None
    reply = response.json()
    (choice,) = reply["choices"]
    return {
        "text": choice["message"]["content"] if "message" in choice else choice["text"],
        "finish_reason": choice["finish_reason"],
        "prompt_tokens": reply["usage"]["prompt_tokens"],
        "completion_tokens": reply["usage"]["completion_tokens"],
    }


@pytest.mark.parametrize("config", [GREEDY, SAMPLES], ids=["greedy", "samples"])
def test_the_same_bodies_get_the_same_replies_from_the_server_and_a_batch_job(serve, use_checkpoint, job, config):
    client = serve(generation_config=config)
    use_checkpoint(config)
    prompts = {"/v1/completions": {"prompt": "Hi"}, "/v1/chat/completions": {"messages": CONVERSATION}}
    lines = [
        {"custom_id": "a", "url": path, "body": {"seed": 7, "max_tokens": 10} | prompt | body}
        for path, prompt in prompts.items()
        for body in BODIES
    ]
    replies = [served(client, line["url"], line["body"]) for line in lines]
    for line, reply, result in zip(lines, replies, job(*lines), strict=True):
        fields = {name: value for name, value in result.items() if name not in ("id", "row")}
        assert (None if "error" in fields else fields) == reply, line
    assert replies.count(None) == 6 and len({reply["text"] for reply in replies if reply}) > 16


def test_an_eos_that_only_the_tokenizer_names_ends_the_reply_everywhere(serve, use_checkpoint, job, command, say):
    unaware = GenerationConfig(eos_token_id=None)
    client = serve(generation_config=unaware)
    use_checkpoint(unaware)
    say([A, EOS, A])
    assert client.generate()["generated_text"] == client.complete()[0]["text"] == "a"
    for result in job({"prompt": "Hi"}, {"prompt": "Hi", "stop": "never"}):
        assert (result["text"], result["finish_reason"], result["completion_tokens"]) == ("a", "stop", 2)
    assert command("generate") == command("chat") == (0, "a\n")


@pytest.mark.parametrize(("name", "neutral", "narrow"), [("top_p", 1.0, 0.9), ("top_k", 0, 40), ("top_k", -1, 40)])
def test_a_filter_that_rules_out_nothing_leaves_a_greedy_checkpoint_greedy(client, job, command, name, neutral, narrow):
    def texts(**given):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
        return [
            client.generate(max_new_tokens=12, seed=1, **given)["generated_text"],
            client.complete(max_tokens=12, seed=1, **given)[0]["text"],
            job({"prompt": "Hi", "max_tokens": 12, "seed": 1, **given})[0]["text"],
            command("generate", "--raw", "--prompt=Hi", "--max-new-tokens=12", "--seed=1", *flags)[1][:-1],
        ]

    greedy = client.complete(max_tokens=12, temperature=0)[0]["text"]
    assert texts(**{name: neutral}) == [greedy] * 4
    (sampled,) = set(texts(**{name: narrow}))
    assert sampled != greedy


def test_a_stop_string_does_not_end_a_reply_within_min_tokens(client, job, say):
    body = {"prompt": "Hi", "min_tokens": 5, "stop": ["\n"]}
    say("\nab\n\ncd\nef")
    expected = {"text": "\nab\n\ncd", "finish_reason": "stop", "prompt_tokens": 2, "completion_tokens": 8}
    assert served(client, "/v1/completions", body) == expected
    assert job(body) == [{"id": 0, "row": 0, **expected}]
    chunks = client.events("/v1/completions", **body)[:-1]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected["text"]


def test_a_huge_number_affects_only_its_own_row(use_checkpoint, chat_checkpoint):
    rows = [{"top_k": 10**400}, {"top_k": 0}, {"min_tokens": 10**400}, {"max_tokens": 10**400}, {"seed": 10**5000}]
    rows = [{"prompt": "Hi", "seed": 1} | row for row in rows]
    results = run_batch(chat_checkpoint, rows, temperature=1, max_new_tokens=6)
    every_token, no_filter, longest, too_long, bad_seed = sorted(results, key=lambda result: result["row"])
    assert every_token["text"] == no_filter["text"] and longest["completion_tokens"] == 6
    assert "max_total_tokens" in too_long["error"] and "`seed` must be" in bad_seed["error"]


def test_a_stop_string_in_json_lines_is_literal(job, say):
    say("a[]b")
    assert job({"prompt": "Hi", "stop": "[]"})[0]["text"] == "a"


def test_a_request_with_no_token_to_choose_fails_alone(client, loaded, monkeypatch, caplog):
    submit, report_step, health = loaded.engine.submit, loaded.engine.on_step, []

    def rule_out_every_token(requests, listener):
        nothing = dict.fromkeys(range(loaded.limits.vocab_size), -math.inf)
        return submit([replace(x, sampling=replace(x.sampling, logit_bias=nothing)) for x in requests], listener)

    def check_health_before_the_step_is_reported(report):
        health.append(client.get("/health").status_code)
        report_step(report)

    monkeypatch.setattr(loaded.engine, "on_step", check_health_before_the_step_is_reported)
    with monkeypatch.context() as patch:
        patch.setattr(loaded.engine, "submit", rule_out_every_token)
        response = client.post("/generate", inputs="Hi")
    assert response.status_code == 424 and "no token can be chosen" in response.json()["error"]
    assert client.generate(max_new_tokens=2)
    assert set(health) == {200} and not [x for x in caplog.records if x.levelno >= logging.ERROR]


def test_a_chat_goes_on_after_a_turn_with_no_token_to_choose(command, say):
    say([280])  # past the vocabulary, so that every token is ruled out
    assert command("chat") == (0, "")


@pytest.fixture
def interrupt(use_checkpoint, loaded, monkeypatch):
    """Holds the engine in its first step, as a compilation does, and presses Ctrl-C then. Returns the time since.

    The signal goes to the engine's thread, so only a wait that wakes by itself can notice it.
    """
    released, pressed = threading.Event(), []

    def hold(report):
        if not pressed:
            time.sleep(0.2)  # for the caller to be waiting
            pressed.append(time.monotonic())
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
            released.wait(3 * AT_ONCE)

    monkeypatch.setattr(loaded.engine, "on_step", hold)
    monkeypatch.setattr(loaded.engine, "close", lambda: released.wait(3 * AT_ONCE))  # which waits for the step
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: time.monotonic() - pressed[0]
    released.set()
    signal.signal(signal.SIGINT, previous)
    list(loaded.engine.stream([Request([A], 1)]))  # the engine has taken the cancellations by then


def test_ctrl_c_ends_run_batch_at_once(interrupt, job):
    with pytest.raises(KeyboardInterrupt):
        job({"prompt": "Hi", "min_tokens": 200})
    assert interrupt() < AT_ONCE


@pytest.mark.parametrize("arguments", [["generate"], ["batch", "--input=in.txt", "--output=out.jsonl"]], ids=str)
def test_ctrl_c_ends_a_command_at_once(interrupt, command, arguments, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("Hi\n")
    monkeypatch.setattr(os, "_exit", sys.exit)
    with pytest.raises(SystemExit, match="130"):
        command(*arguments)
    assert interrupt() < AT_ONCE


def test_ctrl_c_stops_a_chats_reply_at_once(interrupt, command, loaded, monkeypatch):
    monkeypatch.setattr(loaded.engine, "close", lambda: None)
    assert command("chat")[0] == 0 and interrupt() < AT_ONCE


def test_plain_generation_builds_no_grammar(job, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "optimum_tpu.text.grammar", None)
    assert job({"messages": HELLO, "max_tokens": 2})[0]["completion_tokens"] == 2
    assert command("generate", "--max-new-tokens=2")[0] == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_template_file_replaces_the_checkpoints_in_each_command(command, loaded, tmp_path, monkeypatch, encoding):
    template, rows = tmp_path / "template.jinja", tmp_path / "rows.txt"
    template.write_text("é\n{% for m in messages %}{{ m.content }}!{% endfor %}", encoding, newline="\r\n")
    rows.write_text("Hi\n")
    prompts, submit = [], loaded.engine.submit
    monkeypatch.setattr(loaded.engine, "submit", lambda x, listener: prompts.append(x[0].prompt) or submit(x, listener))
    flags = ["--chat-template", str(template), "--max-new-tokens=1"]
    batch = ["batch", "--chat", "--input", str(rows), "--output", str(tmp_path / "out.jsonl"), *flags]
    assert command("chat", *flags)[0] == command(*batch)[0] == 0
    assert [byte_tokenizer().decode(prompt) for prompt in prompts] == ["é\nHi!"] * 2
    template.write_text("{{ messages[0].content }}")
    assert command(*batch)[0] != 0  # it is another job


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        ("{{ x }}".encode("utf-16"), "not UTF-8"),
        (b"", "no chat template"),
        (b"{% if %}", "chat template rejected"),
        (b"template.jinja", "would leave out"),
    ],
)
def test_a_template_file_that_cannot_serve_is_refused_with_the_cause(chat_checkpoint, tmp_path, capsys, content, cause):
    if content is not None:
        (tmp_path / "t").write_bytes(content)
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(["chat", "--model-id", str(chat_checkpoint), "--chat-template", str(tmp_path / "t")]))
    assert stop.value.code and cause in capsys.readouterr().err
