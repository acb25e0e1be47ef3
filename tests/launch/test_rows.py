import codecs
import json

import pytest
from finetuning import JobError
from finetuning.rows import read_rows

from tests.launch.tiny import chat, write_rows

TEXTS = ["Grüße aus Köln", "你好，世界\n第二行", "مرحبا 🙂", "one\u2028row\x85still"]  # noqa: RUF001
JSON_LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
PROSE = "    Первый абзац\nof prose.\n\nA second one."

WAYS_TO_SAVE = {
    "clean": lambda text: text.encode(),
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "windows line ends": lambda text: text.replace("\n", "\r\n").encode(),
    "old mac line ends": lambda text: text.replace("\n", "\r").encode(),
    "no final line end": lambda text: text.rstrip("\n").encode(),
    "blank lines around": lambda text: f"\n \n{text}\n  \n".encode(),
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize(
    ("name", "content", "rows"), [("a.JSONL", JSON_LINES, TEXTS), ("a.txt", PROSE + "\n", [PROSE])]
)
def test_files_as_people_save_them_give_the_clean_rows(tmp_path, way, name, content, rows):
    (tmp_path / name).write_bytes(WAYS_TO_SAVE[way](content))
    assert read_rows([tmp_path / name]) == rows


def test_blank_lines_and_blank_rows_are_skipped(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n\n \t\n{"text": " "}\n{"text": "b", "messages": null}')
    assert read_rows([tmp_path / "a.jsonl"]) == ["a", "b"]


def test_messages_win_over_text_and_files_keep_their_order(tmp_path):
    first = write_rows(tmp_path / "b.jsonl", [{"text": "rendered", **chat("Hi", "Hello")}])
    second = write_rows(tmp_path / "a.jsonl", [{"text": "plain", "id": 7}])
    conversation, text = read_rows([first, second])
    assert (conversation.messages, text) == (chat("Hi", "Hello")["messages"], "plain")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "invalid JSON"),
        (b'[{"text": "a"}]', "one JSON object"),
        (b'{"prompt": "a"}', 'the keys are ["prompt"]'),
        (b'{"text": 5}', '"text" must be a string, not 5'),
        (b'{"text": null}', '"text" must be a string, not null'),
        (b'{"text": "\\ud83d"}', "half of a character"),
        ('{"text": "café"}'.encode("cp1252"), "Save the file as UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "Save the file as UTF-8"),
        (b'{"messages": "Hi"}', '"messages" must be a list'),
        (b'{"messages": []}', "no assistant's reply"),
        (json.dumps(chat("Anyone?")).encode(), "no assistant's reply"),
        (b'{"messages": [{"role": "gpt", "content": "a"}]}', 'message 1: unknown role "gpt"'),
        (b'{"messages": [{"from": "human", "value": "a"}]}', 'message 1: needs a "role"'),
        (json.dumps(chat("Hi", None)).encode(), 'message 2: needs a "role" and a string'),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, cause):
    path = tmp_path / "a.jsonl"
    path.write_bytes(codecs.BOM_UTF8 + b'{"text": "fine"}\r\n\r\n' + line + b"\r\n")
    with pytest.raises(JobError) as error:
        read_rows([path])
    assert str(error.value).startswith(f"{path}, line 3")
    assert cause in str(error.value)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("content", [b"", b" \r\n\n", codecs.BOM_UTF8])
def test_an_empty_file_is_refused_even_beside_a_full_one(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(JobError, match=f"{name} holds no text"):
        read_rows([write_rows(tmp_path / "full.jsonl", [{"text": "a"}]), tmp_path / name])


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(JobError, match=r"absent\.txt: No such file"):
        read_rows([tmp_path / "absent.txt"])
    with pytest.raises(JobError, match="Is a directory"):
        read_rows([tmp_path])
