"""Opening input files, and the text syntax that all readers share: encoding, ignored lines and ClassAd literals."""

import contextlib
import io
import os
import re
from collections.abc import Iterator

from userprio.condor.formats.decompression import DecompressingReader, find_decompressor_factory
from userprio.core.classad_values import ClassAdValue, Expr
from userprio.core.connection_strings import is_connection_string
from userprio.core.errors import Error

STDIN_PATH = "-"
MAX_RECORD_BYTES = 64 * 2**20

SHELL_PROMPT_PATTERN = (
    r"(?:\([\w.-]+\) )?(?:\[[^\]\n=]*\] ?|[\w.-]+@[^\n=$#%>\"]*|PS [^\n>]*|\w*sh-[\d.]+)?[$#%>](?: .*)?"
)
"""Matches a shell prompt, with or without a command: `$ cat history`, `[root@cm ~]# condor_userprio -l`."""
IGNORED_LINE_PATTERN = re.compile(
    rf"\s*+(?:{SHELL_PROMPT_PATTERN}|-- .*|#.*|(?:Shared c|C)onnection to \S+ closed\.|```\w*)?\s*"
)
"""Matches a line that is neither part of an ad nor an error, such as a blank line, a prompt or a comment."""

_MAX_INTEGER_DIGITS = 18
_STRING_LITERAL_PATTERN = re.compile(r'"((?:[^"]|(?<=\\)")*)"', re.DOTALL)
_INTEGER_PATTERN = re.compile(rf"-?[0-9]{{1,{_MAX_INTEGER_DIGITS}}}")
_REAL_PATTERN = re.compile(r"-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


class UnreadableFileError(Error):
    """A file cannot be opened, read or decompressed."""


class UnsupportedFileError(Error):
    """A file's format or content type is not supported."""


@contextlib.contextmanager
def open_input_file(path: str) -> Iterator[io.BufferedIOBase]:
    """Open `path`, or standard input for `STDIN_PATH`, and yield a stream of its decompressed content.

    I/O errors and corrupt compressed data raise `UnreadableFileError`.
    """
    is_stdin = path == STDIN_PATH
    try:
        with open(0 if is_stdin else path, "rb", closefd=not is_stdin) as file:
            create_decompressor = find_decompressor_factory(file.peek(8))
            if create_decompressor is None:
                yield file
                return
            reader = DecompressingReader(file, create_decompressor)
            try:
                yield reader
            except UnsupportedFileError:
                # If the data is corrupt, too little of it was recovered to detect the format: report the corruption.
                if not reader.is_corrupt:
                    raise
            if reader.is_corrupt:
                raise EOFError
    except OSError as error:
        reject_connection_string(path)
        raise UnreadableFileError(f"cannot read it: {error.strerror or error}", format_input_name(path)) from error
    except EOFError as error:
        raise UnreadableFileError(
            "the compressed data is truncated or corrupt; copy the file again", format_input_name(path)
        ) from error


def reject_connection_string(path: str) -> None:
    """Raise `UnreadableFileError` if `path` names no file and may contain a password. The error omits `path`."""
    if is_connection_string(path) and not os.path.lexists(path):
        raise UnreadableFileError("unexpected URL or connection string; expected the path of a file") from None


def format_input_name(path: str) -> str:
    """Return the name of `path` for use in messages."""
    return "standard input" if path == STDIN_PATH else path


def decode_text(data: bytes) -> str:
    """Decode `data` as UTF-8. Invalid bytes are escaped, not replaced, so that distinct names remain distinct."""
    return data.decode("utf-8-sig", "backslashreplace")


def parse_classad_literal(text: str) -> ClassAdValue:
    """Return the value of `text` in the syntax of `-l` output, or an `Expr` if it is no string, number or boolean.

    The only escape sequence is `\\"`, and a string may end in `\\`.
    """
    text = text.strip()
    if text.isascii() and text.isdigit() and len(text) <= _MAX_INTEGER_DIGITS:
        return int(text)
    if text[:1] == '"':
        if text.count('"') == 2 and text[-1] == '"':
            return text[1:-1]
        string_match = _STRING_LITERAL_PATTERN.fullmatch(text)
        if string_match is None:
            return Expr(text)
        return string_match[1].replace('\\"', '"')
    if _REAL_PATTERN.fullmatch(text):
        if "." not in text and _INTEGER_PATTERN.fullmatch(text):
            return int(text)
        return float(text)
    keyword = text.lower()
    if keyword in ("true", "false"):
        return keyword == "true"
    if keyword in ("undefined", "error"):
        return Expr(keyword)
    return Expr(text)
