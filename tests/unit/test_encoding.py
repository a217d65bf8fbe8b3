import codecs
import io
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dlc_matrix.util.encoding import decode_lines, decode_text

ENCODINGS = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
]


class SlowPipe(io.BytesIO):
    """Returns only a few bytes from each read, so that characters and line endings span reads."""

    def __init__(self, content, step):
        super().__init__(content)
        self.step = step

    def read1(self, size=-1):
        return super().read1(self.step)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text("aé😀\r\n\u2028", max_size=30), st.sampled_from(ENCODINGS), st.integers(1, 9), st.integers(1, 6))
def test_lines_match_those_of_a_text_file_that_knows_its_encoding(text, encoding, step, max_length):
    mark, name = encoding
    expected = list(iter(partial(io.StringIO(text, newline=None).readline, max_length), ""))
    assert list(decode_lines(SlowPipe(mark + text.encode(name), step), max_length)) == expected
    assert decode_text(mark + text.encode(name), strict=True) == text


def test_invalid_bytes_are_replaced_unless_decoding_is_strict():
    assert decode_text(b"caf\xe9") == "caf\ufffd"
    assert list(decode_lines(io.BytesIO(b"caf\xe9"), 80)) == ["caf\ufffd"]
    with pytest.raises(UnicodeDecodeError):
        decode_text(b"caf\xe9", strict=True)
