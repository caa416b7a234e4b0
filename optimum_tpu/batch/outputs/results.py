"""The fields of a result, which JSON Lines and Parquet share."""

from collections.abc import Mapping
from typing import Any

from optimum_tpu.batch.outcomes import Choice, Outcome, Reply
from optimum_tpu.batch.outputs.output import Result
from optimum_tpu.batch.summary import Entry

ENTRY_NAMES = ("row", "error", "finish_reason", "prompt_tokens", "completion_tokens", "scored_tokens")
_OWN_NAMES = {
    *ENTRY_NAMES,
    *("id", "text", "reasoning", "tool_calls", "logprobs", "choices", "log_likelihood", "perplexity", "embedding"),
}


def kept_name(name: str) -> str:
    """Returns the name in the output of a field that is kept. One that a result has too gets a prefix."""
    return f"input_{name}" if name.removeprefix("input_").casefold() in _OWN_NAMES else name


def answer_fields(outcome: Outcome) -> Result:
    """Returns the fields of a result that do not come from its row."""
    fields: Result = {}
    if isinstance(outcome.answer, Reply):
        fields = _reply_fields(outcome.answer)
    elif outcome.answer:
        fields = dict(vars(outcome.answer))
    return fields | {"error": outcome.error} if outcome.error else fields


def entry_of(result: Mapping[str, Any]) -> Entry | None:
    """Returns what a job needs to know of a result, or None if this is not a result."""
    position = result.get("row")
    error = result.get("error")
    prompt_tokens = result.get("prompt_tokens") or 0
    new_tokens = result.get("completion_tokens") or result.get("scored_tokens") or 0
    has_counts = isinstance(prompt_tokens, int | float) and isinstance(new_tokens, int | float)
    if not (isinstance(position, int) and has_counts):
        return None
    was_cut = result.get("finish_reason") == "length"
    return Entry(position, None if error is None else str(error), was_cut, int(prompt_tokens), int(new_tokens))


def _reply_fields(reply: Reply) -> Result:
    """Returns the first choice's fields, and any others' too. The count and the ending are those of them all."""
    choices = [_choice_fields(choice) for choice in reply.choices]
    fields = choices[0] | {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    if len(choices) > 1:
        fields["choices"] = [x | {"completion_tokens": choice.tokens} for x, choice in zip(choices, reply.choices)]
    if any(choice.ending == "length" for choice in reply.choices):
        fields["finish_reason"] = "length"
    return fields


def _choice_fields(choice: Choice) -> Result:
    optional = {
        "reasoning": choice.message.get("reasoning_content"),
        "tool_calls": choice.message.get("tool_calls"),
        "logprobs": choice.logprobs,
    }
    present = {name: value for name, value in optional.items() if value is not None}
    return {"text": choice.message["content"] or "", "finish_reason": choice.finish_reason, **present}
