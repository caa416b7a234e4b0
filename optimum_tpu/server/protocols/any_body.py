"""A body of any protocol, told apart by its fields, for the routes of SageMaker and Vertex AI."""

from typing import Annotated, Any

from pydantic import Discriminator, Tag

from optimum_tpu.server.protocols.chat_body import ChatBody
from optimum_tpu.server.protocols.completions import CompletionBody
from optimum_tpu.server.protocols.tgi import GenerateBody


def _tag(body: Any) -> str:
    fields = body if isinstance(body, dict) else {}
    if "messages" in fields:
        return "ChatBody"
    if "prompt" in fields:
        return "CompletionBody"
    return "GenerateBody"


AnyBody = Annotated[
    Annotated[GenerateBody, Tag("GenerateBody")]
    | Annotated[ChatBody, Tag("ChatBody")]
    | Annotated[CompletionBody, Tag("CompletionBody")],
    Discriminator(_tag),
]
