import ast
import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dfq_mm.data.storage.literals import read_literal, write_literal

KEYS = st.text(max_size=4) | st.sampled_from(["type", "class", "None", "__debug__"]) | st.integers()
SETTINGS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
)


def read(text):
    return read_literal(ast.parse(text, mode="eval").body)


@given(SETTINGS)
@example({"name": "a\"'{{$HOME:x}}\\\n🫁", "one": (1,), "far": [-math.inf] * 9})
def test_python_and_the_reader_both_get_back_what_was_written(value):
    text = write_literal(value)
    assert repr(eval(text)) == repr(read(text)) == repr(value)
    assert "{{" not in text


@pytest.mark.parametrize("text", ["open('x')", "os.sep", "dict(a=print(1))", "[x for x in ()]"])
def test_anything_but_data_is_refused(text):
    with pytest.raises(ValueError, match=r"malformed|could not convert"):
        read(text)
