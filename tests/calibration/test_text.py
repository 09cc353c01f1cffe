"""The text files that calibration and perplexity read."""

import csv
import gzip
import io
import json

import pyarrow.parquet
import pytest
import tokenizers

from nmsparse._calibration.data import text
from tests.tiny_models import calibration_windows, make_text, make_tokenizer

SAMPLE = 'Café "naïve" 東京\u2028😀\n\n{braces}\nlast\n'


def read(path, tokenizer=None, field=None):
    return "".join(text.read_documents(path, tokenizer or make_tokenizer(), field))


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
    assert read(tmp_path / name) == SAMPLE


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café au lait".encode("cp1252"), "Windows-1252, save it as UTF-8"),
        ("a.txt", rb"{\rtf1\ansi hello}", "rich text"),
        ("a.txt.gz", gzip.compress(b"some text", mtime=0)[:-9], "not a whole gzip file"),
        ("a.parquet", b"PAR1 cut", "not a whole Parquet file"),
        ("a.csv", b"id,body\n1,a\n", "row 2: there is no field text.*'id', 'body'.*--text-field"),
        ("a.csv", b"text\na, b\n", "Expected 1 columns, got 2"),
        ("a.tsv", b"text\na\tb\n", "got 2.*quoted"),
        ("a.jsonl", b'{"text": 3}', "line 1: expected text, or turns"),
        ("a.jsonl", b'{"messages": [{"from": "human"}]}', "turns with a role and a content"),
        ("a.txt", b"some\0\0\0binary", "not plain text"),
        ("a.txt", b'{"text": "a"}\n{"text": \n{"text": "b"}', "line 2"),
        ("a.txt", b'{"content": "a"}\n{"content": "b"}\n', "line 1"),
        ("a.json", b'[\n{"text": "a"}\n', "not a valid JSON array"),
    ],
)
def test_other_files_are_not_taken_for_text(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


def test_half_an_emoji_in_json_is_replaced(tmp_path):
    (tmp_path / "a.jsonl").write_text(r'{"text": "cut \ud83d"}')
    assert read(tmp_path / "a.jsonl") == "cut ?\n"


def test_only_the_start_of_a_huge_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_CHARACTERS", 8)
    (tmp_path / "a.txt").write_text("abc\n" * 100)
    assert read(tmp_path / "a.txt") == "abc\n" * 2


DOCUMENTS = ['One, "two"; three', "", "two\nlines\tand a tab", "東京" * 70_000]
RECORDS = [{"id": number, "text": document} for number, document in enumerate(DOCUMENTS)]


def as_table(delimiter, names=("id", "text"), encoding="utf-8"):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([names, *map(dict.values, RECORDS), ["", ""]])
    return file.getvalue().encode(encoding)


def as_parquet():
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), file, row_group_size=2)
    return file.getvalue()


FORMS = {
    "a.csv": as_table(","),
    "spreadsheet.CSV": as_table(";", ("ID", " Text"), "utf-8-sig"),
    "a.tsv": as_table("\t", encoding="utf-16"),
    "a.csv.gz": gzip.compress(as_table(",")),
    "a.jsonl.gz": gzip.compress(as_json_lines(DOCUMENTS).encode()),
    "a.json": json.dumps(RECORDS, indent=1).encode(),
    "strings.json": json.dumps(DOCUMENTS).encode(),
    "a.parquet": as_parquet(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_same_documents(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert read(tmp_path / name) == "".join(document + "\n" for document in DOCUMENTS)


@pytest.mark.parametrize(
    ("table", "expected"), [('id, text\n1, "a, b"', "a, b\n"), ("id,text\n1, a", " a\n")]
)
def test_a_space_after_a_comma_is_text_unless_the_header_has_one_too(tmp_path, table, expected):
    (tmp_path / "a.csv").write_text(table)
    assert read(tmp_path / "a.csv") == expected


def chat_tokenizer():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    )
    tokenizer.bos_token = "<unk>"
    return tokenizer


TURNS = [{"role": "user", "content": "Add\n\n1 2"}, {"role": "assistant", "content": "3"}]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": TURNS},
        {"instruction": "Add", "input": "1 2", "output": 3},
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
    ],
)
def test_a_chat_goes_through_the_template(tmp_path, record):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(record | {'note': 'n'})}\n" * 2)
    tokenizer, chat = chat_tokenizer(), "<user>Add\n\n1 2<assistant>3\n"
    assert read(tmp_path / "a.jsonl", tokenizer) == f"<unk>{chat}" * 2
    assert read(tmp_path / "a.jsonl", tokenizer, "note") == "n\n" * 2
    assert read(tmp_path / "a.jsonl") == "Add\n\n1 2\n3\n" * 2
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<unk> $A", special_tokens=[("<unk>", 0)]
    )
    assert read(tmp_path / "a.jsonl", tokenizer) == f"{chat}<unk>{chat}"  # the tokenizer opens the first


def test_records_with_no_text_and_a_cut_last_line_are_skipped_and_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": null}\n{"text": "a"}\n{"id": 1}\n{"text": "b"}\n{"text": "c')
    with pytest.warns(UserWarning, match="skipped 3 records .* the first at line 1"):
        assert read(tmp_path / "a.jsonl") == "a\nb\n"


def test_a_bad_line_counts_only_if_the_text_before_it_is_too_short(tmp_path):
    (tmp_path / "a.jsonl").write_text(as_json_lines([make_text(100)]) + "oops\n" + as_json_lines(["w1"]))

    def windows(count):
        documents = text.read_documents(tmp_path / "a.jsonl", make_tokenizer())
        return calibration_windows(make_tokenizer(), documents, count, 10)

    assert windows(10).flatten().tolist() == make_tokenizer()(make_text(100))["input_ids"]
    with pytest.raises(ValueError, match="line 2: expected JSON Lines"):
        windows(11)


def test_a_bad_line_that_narrows_the_draw_of_windows_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text(as_json_lines([make_text(2000)]) + "oops\n" + as_json_lines(["w1"]))
    documents = text.read_documents(tmp_path / "a.jsonl", make_tokenizer())
    with pytest.warns(UserWarning, match="line 2: expected JSON Lines.* using the 2,000 tokens"):
        assert len(calibration_windows(make_tokenizer(), documents, None, 10, hidden_size=16)) == 128
