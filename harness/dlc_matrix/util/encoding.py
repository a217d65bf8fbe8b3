"""Decodes the text files that users provide.

They are UTF-8, unless a byte order mark says that they are UTF-16, which is what PowerShell's `>` writes.
"""

import io
from collections.abc import Iterator
from functools import partial

import webencodings

_CHUNK_BYTES = 2**16


def decode_text(content: bytes, *, strict: bool = False) -> str:
    """Invalid bytes become U+FFFD, or raise UnicodeDecodeError if `strict` is set. Line endings are not changed."""
    text, _ = webencodings.decode(content, "utf-8", errors="strict" if strict else "replace")
    return text


def decode_lines(stream: io.BufferedIOBase, max_length: int) -> Iterator[str]:
    """Yield the lines of a stream with "\\n" as the line ending. Longer lines are split, to limit the memory used."""
    chunks, _ = webencodings.iter_decode(iter(partial(stream.read1, _CHUNK_BYTES), b""), "utf-8")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    unfinished = ""
    for chunk in chunks:
        buffer = io.StringIO(unfinished + newlines.decode(chunk))
        unfinished = ""
        while line := buffer.readline(max_length):
            if line.endswith("\n") or len(line) == max_length:
                yield line
            else:
                unfinished = line
    if last_line := unfinished + newlines.decode("", final=True):
        yield last_line
