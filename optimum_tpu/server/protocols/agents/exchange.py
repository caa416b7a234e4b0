"""What a request is in both protocols: one conversation going in, and one reply's blocks coming out."""

from dataclasses import replace

from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.protocols.agents.blocks import BlockReader
from optimum_tpu.text.chat.conversation import Conversation
from optimum_tpu.text.chat.reply import prepare_chat
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.schemas import GrammarSource
from optimum_tpu.text.stream import ReplyDecoder


class AgentExchange:
    """A request for one reply to a conversation.

    The reply ends with the context at the latest, since agents ask for one large number of tokens on every turn.
    """

    def __init__(
        self,
        model: ServedModel,
        conversation: Conversation,
        parameters: GenerationParameters,
        response_format: GrammarSource | None,
    ) -> None:
        to_the_end = replace(parameters, max_new_tokens=None, fill_context=True)
        chat = prepare_chat(model, conversation, to_the_end, response_format)
        (decoder,) = chat.decoders
        if parameters.max_new_tokens and parameters.max_new_tokens < decoder.request.max_new_tokens:
            decoder.request = replace(decoder.request, max_new_tokens=parameters.max_new_tokens)
        self.decoders: list[ReplyDecoder] = [decoder]
        self.prompt_characters = len(chat.prompt_text)
        self._decoder = decoder
        self._reader = BlockReader()
