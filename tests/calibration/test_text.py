"""The text files that calibration and perplexity read."""

import csv
import gzip
import io
import json
from contextlib import closing

import pyarrow.parquet
import pytest
import tokenizers

from nmsparse._calibration.data import datasets, text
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
        ("a.txt", rb"{\rtf1\ansi hello}", "rich text"),
        ("a.txt.gz", gzip.compress(b"some text", mtime=0)[:-9], "not a whole gzip file"),
        ("a.parquet", b"PAR1 cut", "not a whole Parquet file"),
        ("a.csv", b"PK\x03\x04" + bytes(range(256)), "not plain text; if it is an archive"),
        ("a.csv", b"id,body\n1,a\n", "row 2: there is no field text.*'id', 'body'.*--text-field"),
        ("a.csv", b"id,kind,body\n1,text,a\n2,text,b\n", "no field text.*'id', 'kind', 'body'"),
        ("a.csv", b"text\na, b\n", "row 2: it has 2 cells"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "row 3: a cell opens with a quote"),
        ("a.csv", b'id,text\n1,"a\n2,"b"\n', "row 2: a cell opens with a quote"),
        ("a.jsonl", b'{"text": 3}', "no record has text; line 1"),
        ("a.jsonl", b'{"messages": [{"speaker": "a"}]}', "turns with a role and a content"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "none has any text"),
        ("a.txt", b"some\0\0\0binary", "not plain text"),
        ("a.txt", b'{"text": "a"}\nsome\nprose\n', "line 2: expected JSON Lines"),
        ("a.txt", b'{"content": "a"}\n{"content": "b"}\n', "line 1: there is no field"),
        ("a.txt", b'{\n "data": [{"text": "a"}]\n}', "there is no field .* only 'data'"),
        ("a.json", b'[\n{"text": "a"},\n{text: "b"}]', "not valid JSON.*line 3"),
        ("a.txt", "“Сегодня И вчера”, 東京\n".encode() * 9 + b"\xe9 more\n", "line 10: .* save it as UTF-8"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*skipped 1 of")
def test_other_files_are_not_taken_for_text(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


def test_half_an_emoji_in_json_is_replaced(tmp_path):
    (tmp_path / "a.jsonl").write_text(r'{"text": "cut \ud83d"}')
    assert read(tmp_path / "a.jsonl") == "cut ?\n"


ENGLISH = "The river rose in the night, and by morning the lower town was under water.\n"
WESTERN = [
    "café au lait",
    "Müller",
    "It\u2019s “fine” \u2013 really…",
    "The naïve buyer paid £5, or 6 €.",
    "Größe und Maß, schöne Grüße aus Köln.",
    "¿Dónde está el niño? Mañana.",
    "São João, não há razão.",
    "Où est le cœur de la forêt ? À côté, déjà.",
    "Smörgåsbord på ön; blåbærsyltetøy",
]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line", WESTERN)
def test_western_text_short_long_and_late(tmp_path, line, encoding):
    for content in (f"{line}\n", f"{line}\n" * 300, f"{ENGLISH * 3000}{line}\n"):
        (tmp_path / "a.txt").write_text(content, encoding)
        assert read(tmp_path / "a.txt") == content


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("Привет, как дела? Сегодня хорошая погода.", "cp1251"),
        ("Zażółć gęślą jaźń, dziś jest piękna pogoda.", "cp1250"),
        ("今日は天気がいいので、公園へ散歩に行きます。", "cp932"),
        ("今天天气很好。我们去公园散步。", "gbk"),
    ],
)
def test_other_code_pages_are_not_taken_for_western(tmp_path, line, encoding):
    (tmp_path / "a.txt").write_text(f"{line}\n" * 20, encoding)
    assert read(tmp_path / "a.txt") == f"{line}\n" * 20


def test_utf_8_is_known_by_a_character_after_megabytes(tmp_path):
    (tmp_path / "a.txt").write_text(content := ENGLISH * 70_000 + "café\n", "utf-8")
    assert read(tmp_path / "a.txt").endswith(content[-100:])


SAVED = [
    ("a.csv", "id,text\n1,Où est le café\n2,déjà vu\n".encode("cp1252")),
    ("a.csv", "sep=;\nid;text\n1;Où est le café\n2;déjà vu\n"),
    ("a.csv", "Our report,\n,\n# Exported, today\nid,text\n1,Où est le café\n2,déjà vu\n"),
    ("a.csv", "Our report\n\ntext\nOù est le café\ndéjà vu\n"),
    ("a.csv", "\ufeffid,text\n1,Où est le café\n\ufeffid,text\n2,déjà vu\n"),
    ("a.csv", "id,text,note\n1,Où est le café\n   \n2,déjà vu,n\n,,\n"),
    ("a.csv", "id,text\n1,Où est le café,\n2,déjà vu\n"),
    ("a.txt", "id\ttext\n1\tOù est le café\n2\tdéjà vu\n".encode("utf-16")),
    ("a.txt", "\ufeffOù est le café\n\ufeffdéjà vu\n"),
    ("a.txt", "Ou\u0300 est le cafe\u0301\nde\u0301ja\u0300 vu\n"),
    ("a.txt", "Où est le café\ndéjà vué".encode()[:-1]),
    ("a.txt", gzip.compress("Où est le café\ndéjà vu\n".encode())),
    ("a.txt", '[{"text": "Où est le café"}, {"text": "déjà vu"}]'),
    ("a.txt", '[\n "Où est le café",\n "déjà vu"\n]'),
    ("a.txt", '{\n "text": "Où est le café"\n}\n{\n "text": "déjà vu"\n}\n'),
    ("a.json", '\ufeff[{"text": "Où est le café"}]\ufeff[{"Text": "déjà vu"},]'),
    ("a.jsonl", as_json_lines(["Où est le café\0\0", "déjà vu"])),
    ("a.jsonl", '\ufeff{"text": "Où est le café"}\n\ufeff{"text": "déjà vu"}\n'),
]


@pytest.mark.parametrize(("name", "content"), SAVED)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert read(tmp_path / name) == "Où est le café\ndéjà vu\n"


@pytest.mark.parametrize("line", ["[1] A note", '["Hello" she said]', "text, and more", "{a} b", "text"])
def test_prose_is_not_taken_for_records(tmp_path, line):
    (tmp_path / "a.txt").write_text(f"{line}\nmore\n")
    assert read(tmp_path / "a.txt") == f"{line}\nmore\n"


@pytest.mark.parametrize(
    "cells",
    [['"Open', "b", "c"], ['"Hi" she said', "b"], ['"Open', "b", 'shut"'], ['"Whole"', 'a 5" disk'], ['"']],
)
def test_a_tsv_cell_may_open_with_a_quote(tmp_path, cells):
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells))
    assert read(tmp_path / "a.tsv").splitlines() == cells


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
    "a.parquet.gz": gzip.compress(as_parquet()),
    "parquet.txt": as_parquet(),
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


def as_parts(content):
    return [{"type": "image", "text": None}, {"type": "text", "text": content}]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": TURNS},
        {"messages": [turn | {"content": as_parts(turn["content"])} for turn in TURNS]},
        {"conversations": [{"from": "human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}]},
        {"messages": json.dumps(TURNS), "text": ""},
        {"messages": repr(TURNS)},
        {"instruction": "Add\n\n1 2", "input": float("nan"), "output": "3"},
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


def test_a_template_that_takes_only_parts_gets_the_text(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": TURNS}))
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}<{% for p in m.content %}{{ p.text }}{% endfor %}>{% endfor %}"
    )
    assert read(tmp_path / "a.jsonl", tokenizer) == "<Add\n\n1 2><3>\n"
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(ValueError, match=r"template refuses this chat \(roles must alternate"):
        read(tmp_path / "a.jsonl", tokenizer)


@pytest.mark.parametrize(
    "bad", ['{"text": null}', '{"text": NaN}', '{"text": 42}', '{"id": 1}', '{"messages": []}', "null", "7"]
)
@pytest.mark.parametrize("form", ["{}\n{}\n{}\n{}\n{}", "[{}, {}, {}, {}, {}"])
def test_records_with_no_text_and_a_cut_last_one_are_skipped_and_counted(tmp_path, bad, form):
    (tmp_path / "a.json").write_text(form.format(bad, '{"text": "a"}', bad, '{"text": "b"}', '{"text": "c'))
    with pytest.warns(UserWarning, match="skipped 3 of 5 records, the first at (line|item) 1"):
        assert read(tmp_path / "a.json") == "a\nb\n"


def test_an_array_may_be_cut_anywhere(tmp_path):
    last = json.dumps({"text": 'é "b"\\', "n": -1.5e-9, "ok": [True, None]}, indent=1)
    for end in range(1, len(last)):
        (tmp_path / "a.json").write_text('[{"text": "a"}, ' + last[:end])
        with pytest.warns(UserWarning, match="skipped 1 of 2"):
            assert read(tmp_path / "a.json") == "a\n"


def windows_of(path, count):
    with closing(text.read_documents(path, make_tokenizer())) as documents:
        return calibration_windows(make_tokenizer(), documents, count, 10, hidden_size=16)


@pytest.mark.filterwarnings("ignore:.*skipped 1 of")
def test_a_fault_counts_only_in_the_part_that_the_windows_come_from(tmp_path):
    (tmp_path / "a.jsonl").write_text(as_json_lines([make_text(2000)]) + "oops\noops\n")
    assert (
        windows_of(tmp_path / "a.jsonl", 10).flatten().tolist()
        == make_tokenizer()(make_text(100))["input_ids"]
    )
    for count in (201, None):
        with pytest.raises(ValueError, match=r"a\.jsonl: line 2: expected JSON Lines"):
            windows_of(tmp_path / "a.jsonl", count)


LINES = make_text(60_000).splitlines()
LONG = {
    "a.txt": "\n".join(LINES),
    "a.jsonl": as_json_lines(LINES),
    "a.json": json.dumps([{"text": line} for line in LINES]),
    "a.tsv": "id\ttext\n" + "".join(f'1\t"{line}\n"\n' for line in LINES),
}


@pytest.mark.filterwarnings("ignore:.*skipped 1 of")
@pytest.mark.parametrize("name", LONG)
def test_the_start_of_a_file_beyond_the_limit_will_do(tmp_path, monkeypatch, name):
    monkeypatch.setattr(datasets, "MAX_BYTES", 1 << 16)
    (tmp_path / name).write_text(LONG[name])
    assert (
        windows_of(tmp_path / name, 900).flatten().tolist()
        == make_tokenizer()(LONG["a.txt"])["input_ids"][:9000]
    )
    with pytest.raises(ValueError, match="too little text in its first"):
        windows_of(tmp_path / name, 5000)


@pytest.mark.parametrize(
    ("name", "opening", "filling"),
    [
        ("a.txt", "", "\n"),
        ("a.jsonl", "", "\n"),
        ("a.jsonl", "", '{"text": null}\n'),
        ("a.json", "[", "null,"),
        ("a.csv", "id,text\n", ",\n"),
    ],
)
def test_the_limit_counts_what_is_read_not_what_is_kept(tmp_path, monkeypatch, name, opening, filling):
    monkeypatch.setattr(datasets, "MAX_RECORDS", 1000)
    (tmp_path / name).write_bytes(gzip.compress((opening + filling * 200_000).encode()))
    with pytest.raises(ValueError, match=r"too little text in its first .* 1,000 lines or records"):
        windows_of(tmp_path / name, None)


@pytest.mark.parametrize(("limit", "value"), [("MAX_RECORDS", None), ("MAX_BYTES", " " * 100)])
def test_the_limits_hold_for_parquet(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(datasets, limit, 1000)
    pyarrow.parquet.write_table(pyarrow.table({"text": [value] * 2000}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="too little text in its first"):
        windows_of(tmp_path / "a.parquet", None)
