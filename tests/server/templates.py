"""Chat templates in the manner of several families, and a tool to offer them."""

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
            "$defs": {"city": {"enum": ["Oslo", "Rome"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def chat_template(call, opening=""):
    """`call` writes the function `f`. `opening` follows the header of the reply."""
    return (
        "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
        "{% for message in messages %}<|im_start|>{{ message.role + '\n' + message.content }}"
        "{% for f in message.tool_calls | default([]) | map(attribute='function') %}" + call + "{% endfor %}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


_TAGGED_CALL = '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
TAGGED = chat_template(_TAGGED_CALL)
BARE = chat_template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
XML = chat_template(
    "<tool_call>\n<function={{ f.name }}>{% for key, value in f.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>{% endfor %}</function>\n</tool_call>"
)
UNKNOWN = chat_template("[CALL]{{ f.name }}[ARGS]{{ f.arguments.values() | list }}")
MAY_THINK = chat_template(_TAGGED_CALL, "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}")
MUST_THINK = chat_template(_TAGGED_CALL, "{# </think> #}{{ reasoning_effort }}<think>\n")
