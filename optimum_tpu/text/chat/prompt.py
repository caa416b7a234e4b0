"""Writes a conversation as a prompt, with the model's chat template."""

import inspect
import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from transformers.utils.chat_template_utils import render_jinja_template

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.chat import repairs
from optimum_tpu.text.chat.conversation import EFFORTS, INSTRUCTING_ROLES, Conversation, Message, ToolError
from optimum_tpu.text.chat.derivation import derive_format
from optimum_tpu.text.chat.formats import BARE_JSON
from optimum_tpu.text.chat.template import ChatTemplate
from optimum_tpu.text.escaping import Escaper, RenderedText
from optimum_tpu.text.schemas import Json, check_depth
from optimum_tpu.text.tokenizer import ChatTemplateError, Tokenizer

_MUST_CALL = 'Answer with a call of one of these functions, as {"name": ..., "arguments": ...}:'


class ChatFormat:
    """How one model converses: it writes prompts, and knows the format of the replies."""

    def __init__(self, tokenizer: Tokenizer, allow_special_tokens: bool = False) -> None:
        self.template = ChatTemplate(tokenizer)
        self.reply = derive_format(self.template)
        self._tokenizer = tokenizer
        self.escaper = Escaper(() if allow_special_tokens else self._control_tokens())

    def render(self, conversation: Conversation) -> RenderedText:
        """Returns the text of the prompt, or refuses a conversation that the template cannot express."""
        check_depth([tool.parameters for tool in conversation.tools])
        if conversation.offered_tools and not conversation.must_call:
            self._check_calls_can_be_read()
        messages = [self._with_whole_content(message) for message in self._with_tools(conversation)]
        tools = conversation.offered_tools if self.template.shows_tools else ()
        variables = self._variables(conversation)
        try:
            text = self.template.render(messages, tools, self.escaper, **variables)
        except RecursionError:
            raise InvalidInputError("the conversation nests objects and arrays too deeply") from None
        self.template.check_nothing_is_lost(conversation.messages, tools, **variables)
        if conversation.reasoning_effort == "none" and variables["add_generation_prompt"]:
            text += self._end_of_thinking(text)
        return self.escaper.restore(text)

    def _with_whole_content(self, message: Message) -> Message:
        """Hides a mark that closes no thinking, or the template would drop what the assistant said before it."""
        thinking = self.reply.thinking
        if message.role != "assistant" or not thinking or message.content.lstrip().startswith(thinking.opening):
            return message
        return replace(message, content=self.escaper.break_up(message.content, thinking.closing))

    def _end_of_thinking(self, prompt: str) -> str:
        """Returns what closes the thinking for the model, where its template has no switch for that."""
        thinking = self.reply.after(prompt).thinking
        if thinking is None or (self.template.mentions("enable_thinking") and not thinking.begun):
            return ""
        return ("" if thinking.begun else thinking.opening) + thinking.closing + self.reply.next_message

    def _control_tokens(self) -> set[str]:
        """Returns the special tokens, and any other added ones with which the template sets turns apart."""
        turns = ""
        with suppress(ChatTemplateError):
            turns = self.template.render([Message("system", "Rules."), *repairs.PLAIN_TRIAL])
        if thinking := self.reply.thinking:  # templates look for these in what the assistant said
            turns = turns.replace(thinking.opening, "").replace(thinking.closing, "")
        added = self._tokenizer.inner.added_tokens_decoder.values()
        return {token.content for token in added if token.special or token.content in turns}

    def _check_calls_can_be_read(self) -> None:
        """Refuses to leave it to the model whether to call, where its calls would come back as content."""
        declared = self.reply.response_template["fields"] if self.reply.response_template else {}
        if self._tokenizer.has_chat_template and not (self.reply.calls or "tool_calls" in declared):
            fault = "this model's chat template writes calls in an unknown form"
            message = f'`tool_choice` "auto" is not supported, as {fault}: use "required", or name a function'
            raise ToolError(message, "tool_choice")

    def _with_tools(self, conversation: Conversation) -> list[Message]:
        """Returns the messages with the request's `tool_prompt`, and with the tools if the template ignores them."""
        messages = list(conversation.messages)
        if conversation.continue_final_message and messages[-1].for_template() == {"role": "assistant", "content": ""}:
            messages = messages[:-1] or messages  # to continue nothing is to begin
        if not conversation.offered_tools:
            return messages
        ending = conversation.tool_prompt
        if not self.template.shows_tools:
            listing = json.dumps([x.for_template()["function"] for x in conversation.offered_tools], ensure_ascii=False)
            if conversation.must_call:
                ending = f"{ending or _MUST_CALL}\n{listing}"
            else:  # at the start, where it stays from turn to turn
                example = (self.reply.calls or BARE_JSON).example("function_name", {"argument": "value"})
                if messages[0].role not in INSTRUCTING_ROLES:
                    messages.insert(0, Message("system", ""))
                messages[0] = _extended(messages[0], f"You may call these functions:\n{listing}\nA call is:\n{example}")
        if ending:
            last = max(0, len(messages) - (2 if conversation.continued is not None else 1))
            messages[last] = _extended(messages[last], ending)
        return messages

    def _variables(self, conversation: Conversation) -> Json:
        """Returns the variables that the conversation sets in the chat template."""
        variables = dict(conversation.template_variables)
        if variables:
            _check_variable_names(variables, self._tokenizer)
        if conversation.reasoning_effort is not None:
            variables = self._effort_variables(conversation.reasoning_effort) | variables
        if conversation.continued is not None:
            return variables | {"add_generation_prompt": False, "continue_final_message": True}
        return variables | {"add_generation_prompt": conversation.add_generation_prompt}

    def _effort_variables(self, effort: str) -> Json:
        """Returns the variables for the nearest effort that the template takes."""
        if effort == "none" and effort in self._efforts:
            return _switches(effort)
        taken = [other for other in reversed(EFFORTS[1:]) if other in self._efforts]
        nearest = min(taken, key=lambda other: abs(EFFORTS.index(other) - EFFORTS.index(effort)), default=None)
        return _switches(nearest) if nearest else {}

    @cached_property
    def _efforts(self) -> set[str]:
        """The efforts that the template does not reject."""
        efforts = set()
        for effort in EFFORTS:
            with suppress(ChatTemplateError):
                self.template.render(repairs.PLAIN_TRIAL, **_switches(effort))
                efforts.add(effort)
        return efforts


def check_can_chat(tokenizer: Tokenizer) -> None:
    """Refuses a model that has no chat template, or one that takes no message of a user's."""
    ChatFormat(tokenizer).render(Conversation.from_user("Hello."))


def _switches(effort: str) -> Json:
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none"}


def _extended(message: Message, text: str) -> Message:
    return replace(message, content=f"{message.content}\n\n{text}" if message.content else text)


def _check_variable_names(variables: Json, tokenizer: Tokenizer) -> None:
    """Refuses the names of transformers' own keywords, where `chat_template` would run a client's template."""
    reserved = {"self", "messages"}
    for function in (tokenizer.inner.apply_chat_template, render_jinja_template):
        reserved.update(inspect.signature(function).parameters)
    reserved.discard("documents")
    taken = sorted(variables.keys() & reserved)
    if taken:
        raise InvalidInputError(f"`chat_template_kwargs` cannot set `{taken[0]}`")
