"""An event written from a template is the event written whole."""

from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_tpu.server.encoding import BLANK, encode, template

TEXTS = st.text('%sd"\\\n\u2028é{}u0', max_size=8)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(TEXTS, TEXTS | st.just(BLANK), st.integers(0, 9))
def test_neither_the_models_name_nor_the_text_is_read_as_a_format(name, text, index):
    def event(text, index):
        return {"model": name, "choices": [{"text": text, "index": index}]}

    assert template(event(BLANK, BLANK)) % (encode(text), index) == encode(event(text, index))
