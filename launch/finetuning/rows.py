"""Reads and checks data files. Needs no tokenizer, so a bad file is reported before anything is loaded."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from finetuning import JobError

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
LEADING_BLANK_LINES = re.compile(r"\A\s*\n")
ROLES = ("system", "developer", "user", "assistant", "tool")
ROW_FORMAT = 'Each line must be one JSON object with "text" or "messages".'


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    tools: list[Any] | None
    where: str

    @property
    def replies(self) -> list[int]:
        """Indices of the assistant's turns. An opening greeting answers nothing, so it is only context."""
        return [index for index, turn in enumerate(self.messages) if index and turn["role"] == "assistant"]


Row = str | Conversation


def python_documentation() -> list[Row]:
    return list(dict.fromkeys(topics.values()))


def read_rows(paths: Sequence[Path]) -> list[Row]:
    rows: list[Row] = []
    for path in paths:
        text = _read_text(path)
        is_json = path.suffix.lower() in JSON_LINES_SUFFIXES
        in_file = _parse_lines(text, path) if is_json else [LEADING_BLANK_LINES.sub("", text).rstrip()]
        found = [row for row in in_file if isinstance(row, Conversation) or row.strip()]
        if not found:
            raise JobError(f"{path} holds no text. Fill it, or leave it out.")
        rows += found
    return rows


def _read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error.strerror}. Name a text or JSON Lines file.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise JobError(f"{path}, line {line}: not UTF-8 ({error.reason}). Save the file as UTF-8.") from None
    if "\0" in text:  # UTF-16 and binary files can pass for UTF-8.
        line = text.count("\n", 0, text.index("\0")) + 1
        raise JobError(f"{path}, line {line}: not UTF-8 text (a NUL byte). Save the file as UTF-8.")
    return text


def _parse_lines(text: str, path: Path) -> Iterator[Row]:
    # Not splitlines(), which also splits at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield _parse_row(line, where=f"{path}, line {number}")


def _parse_row(line: str, where: str) -> Row:
    try:
        row = json.loads(line)
        json.dumps(row, ensure_ascii=False).encode()  # Tokenizers refuse half of a surrogate pair.
    except json.JSONDecodeError as error:
        raise JobError(f"{where}: invalid JSON ({error.msg}: column {error.colno}). {ROW_FORMAT}") from None
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise JobError(f"{where}: {half} is half of a character. Complete or remove it.") from None

    match row:
        case {"messages": list(messages)}:
            return _check(Conversation(messages, row.get("tools"), where))
        case {"messages": messages} if messages is not None:
            raise JobError(f'{where}: "messages" must be a list, not {_excerpt(messages)}.')
        case {"text": str(text)}:
            return text
        case {"text": text}:
            raise JobError(f'{where}: "text" must be a string, not {_excerpt(text)}.')
        case dict():
            raise JobError(f"{where}: the keys are {_excerpt(list(row))}. {ROW_FORMAT}")
    raise JobError(f"{where}: found {_excerpt(row)}. {ROW_FORMAT}")


def _check(conversation: Conversation) -> Conversation:
    for number, message in enumerate(conversation.messages, start=1):
        where = f"{conversation.where}, message {number}"
        match message:
            case {"role": role} if role not in ROLES:
                raise JobError(f"{where}: unknown role {_excerpt(role)}. Use one of {', '.join(ROLES)}.")
            case {"role": _, "content": str()} | {"role": "assistant", "tool_calls": [_, *_]}:
                continue
        raise JobError(f'{where}: needs a "role" and a string as "content", but is {_excerpt(message)}.')
    if not conversation.replies:
        raise JobError(f"{conversation.where}: no assistant's reply to learn. Add one, or remove the row.")
    return conversation


def _excerpt(value: object, width: int = 80) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= width else f"{text[:width]}..."
