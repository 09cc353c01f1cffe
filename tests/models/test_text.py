"""The text files that calibration and perplexity read."""

import json

import pytest

from nmsparse._models import text

SAMPLE = 'Café "naïve" 東京\u2028😀\n\n{braces}\nlast\n'


def as_json_lines(lines):
    return "".join(json.dumps({"id": 1, "text": line}, ensure_ascii=False) + "\n" for line in lines)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", SAMPLE),
        ("a.txt", SAMPLE.removesuffix("\n")),
        ("a.jsonl", as_json_lines(SAMPLE.split("\n")[:-1]) + "\n"),
        ("no suffix", "\n" + as_json_lines([SAMPLE.replace("\n", "\r\n")])),
    ],
    ids=["plain", "no final newline", "a record a line", "one record"],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline, name, content):
    (tmp_path / name).write_text(content, encoding, newline=newline)
    assert text.read_text(tmp_path / name) == SAMPLE


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café au lait".encode("cp1252"), "save it as UTF-8"),
        ("a.txt", b"some\0\0\0binary", "not plain text"),
        ("a.txt", b'{"text": "a"}\n{"text": null}\n', "line 2"),
        ("a.txt", b'{"content": "a"}\n{"content": "b"}\n', "line 1"),
        ("a.json", b'[\n{"text": "a"}\n]', "line 1: expected JSON Lines"),
    ],
)
def test_other_files_are_not_taken_for_text(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        text.read_text(tmp_path / name)


def test_half_an_emoji_in_json_is_replaced(tmp_path):
    (tmp_path / "a.jsonl").write_text(r'{"text": "cut \ud83d"}')
    assert text.read_text(tmp_path / "a.jsonl") == "cut ?\n"


def test_only_the_start_of_a_huge_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_CHARACTERS", 8)
    (tmp_path / "a.txt").write_text("abc\n" * 100)
    assert text.read_text(tmp_path / "a.txt") == "abc\n" * 2
