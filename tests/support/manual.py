"""Finds the examples in the manual, and replaces the output that they show with the actual output.

In a ```console block, a line that begins with `$ ` is a command, and the following lines are its terminal output.
A nonzero exit code is a last line such as `[exit code 3]`. A line `...` stands for the rest of the output.
A ```python block that prints anything is followed by a ```text block with its output.
"""

import re
from typing import NamedTuple

from tests.support.ad_builders import REPOSITORY_ROOT

README_PATH = REPOSITORY_ROOT / "README.md"
DOCS_PAGES = tuple(sorted((REPOSITORY_ROOT / "docs").glob("*.md")))
MANUAL_PAGES = (README_PATH, *DOCS_PAGES)
_TRUNCATION_MARKER = "..."
_MAX_NEW_OUTPUT_LINES = 30
_CONSOLE_BLOCK_PATTERN = re.compile(r"(?s)(?<=```console\n).*?(?=```)")
_PYTHON_BLOCK_PATTERN = re.compile(r"(?s)```python\n(?P<source_code>.*?)```\n(?:\n```text\n.*?```\n)?")


class _ConsoleExample(NamedTuple):
    """One command of a console block, with the output that the page shows."""

    command: str
    output_lines: list[str]

    def replace_output(self, output, exit_code):
        """Return the example with `output` and `exit_code`.

        The output is truncated at the line of the existing marker. An example with no output yet gets at most
        `_MAX_NEW_OUTPUT_LINES`.
        """
        lines = [line.rstrip() for line in output.rstrip().splitlines()]
        max_line_count = len(lines) if self.output_lines else _MAX_NEW_OUTPUT_LINES
        if _TRUNCATION_MARKER in self.output_lines:
            max_line_count = self.output_lines.index(_TRUNCATION_MARKER)
        if len(lines) > max_line_count:
            lines = [*lines[:max_line_count], _TRUNCATION_MARKER]
        if exit_code:
            lines.append(f"[exit code {exit_code}]")
        return self._replace(output_lines=lines)

    def __str__(self):
        return "\n".join([f"$ {self.command}", *self.output_lines]) + "\n"


def read_code_blocks(page_path, language):
    """Return the contents of the fenced blocks of `language` in `page_path`."""
    return re.findall(rf"(?s)```{language}\n(.*?)```", page_path.read_text())


def refresh_console_blocks(page_text, run_command):
    """Return `page_text` with the output and exit code that `run_command` returns for each command, in order."""

    def refresh_block(match):
        examples = [example.replace_output(*run_command(example.command)) for example in _parse_examples(match[0])]
        return "\n".join(map(str, examples))

    return _CONSOLE_BLOCK_PATTERN.sub(refresh_block, page_text)


def refresh_python_blocks(page_text, run_program):
    """Return `page_text` with the output that `run_program` returns for each Python block, in order."""

    def refresh_block(match):
        python_block = f"```python\n{match['source_code']}```\n"
        output = run_program(match["source_code"]).rstrip()
        return f"{python_block}\n```text\n{output}\n```\n" if output else python_block

    return _PYTHON_BLOCK_PATTERN.sub(refresh_block, page_text)


def _parse_examples(console_block):
    examples = []
    for example_text in re.split(r"(?m)^\$ ", console_block)[1:]:
        command, *output_lines = example_text.rstrip().splitlines()
        examples.append(_ConsoleExample(command, output_lines))
    return examples
