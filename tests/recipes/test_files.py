"""The plumbing that the readers share."""

import bz2
import datetime
import gzip
import lzma
import zipfile

import openpyxl
import pytest

from resilient import InputError
from resilient.recipes.files import compression, tables
from resilient.recipes.files.json_values import parse_json
from resilient.recipes.files.text import UNICODE_OR_WESTERN, read_text


def tables_with(names):
    """A short table with the names in each row, and a long one with the names only in its header."""
    yield "".join(f"2020-01-0{day},{names},{day}\n" for day in range(1, 5))
    yield f"date,{names}\n" + "".join(f"2020-01-01,{n}\n" for n in range(1000))


def saved(folder, data, name="table.csv"):
    (folder / name).write_bytes(data)
    return folder / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_usual_encodings_need_no_key(tmp_path, encoding):
    for names in ("plain", "MÜNCHEN,CÔTÉ", "São Paulo,Açaí", "Määrä,€,µg/m³"):
        for text in tables_with(names):
            path = saved(tmp_path, text.replace("\n", "\r\n").encode(encoding))
            assert read_text(path, allowed=UNICODE_OR_WESTERN).content == text


@pytest.mark.parametrize(
    ("encoding", "names"), [("cp1251", "Уфа"), ("gbk", "北京"), ("shift_jis", "東京,大阪"), ("cp1253", "Αθήνα")]
)
def test_another_encoding_needs_its_key(tmp_path, encoding, names):
    for text in tables_with(names):
        path = saved(tmp_path, text.encode(encoding))
        with pytest.raises(InputError, match="recipe.encoding"):
            read_text(path, allowed=UNICODE_OR_WESTERN)
        assert read_text(path, encoding).content == text


def test_damaged_text_is_refused(tmp_path):
    with pytest.raises(InputError, match="recipe.encoding"):
        read_text(saved(tmp_path, "Zürich\n".encode() + b"\xe9\n"), allowed=UNICODE_OR_WESTERN)
    with pytest.raises(InputError, match="line 2 holds a NUL"):
        read_text(saved(tmp_path, b"date,sales\n\x002020-01-01,1\n"))
    assert read_text(saved(tmp_path, b"")).content == ""


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("csv", gzip)])
def test_compressed_files_are_unpacked_up_to_a_limit(tmp_path, monkeypatch, suffix, library):
    packed = library.compress(b"a" * 100_000)
    with pytest.raises(InputError, match="cannot be read"):
        read_text(saved(tmp_path, packed[:-9], f"cut.{suffix}"))
    path = saved(tmp_path, packed, f"table.{suffix}")
    assert read_text(path).content == "a" * 100_000
    monkeypatch.setattr(compression, "ANY_RATIO_BYTES", 1000)
    with pytest.raises(InputError, match="200 times its size"):
        read_text(path)


def test_a_zip_archive_holds_one_file(tmp_path):
    path = tmp_path / "table.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.csv", "a")
        archive.writestr("__MACOSX/._a.csv", "\0")
    assert read_text(path).content == "a"
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", "b")
    with pytest.raises(InputError, match="holds 2 files"):
        read_text(path)


def test_rows_keep_their_line_numbers(tmp_path):
    text = read_text(saved(tmp_path, b'a,"b\nc"\n\n,\nd, e\n'))
    assert list(tables.csv_rows(text, ",")) == [(1, ["a", "b\nc"]), (5, ["d", "e"])]
    assert next(tables.csv_rows(text, ",", quoted=False)) == (1, ["a", '"b'])


def test_a_workbook_gives_rows_of_text_up_to_a_limit(tmp_path, monkeypatch):
    workbook = openpyxl.Workbook()
    for row in ([], [datetime.date(2020, 1, 2), 1.5, None, datetime.timedelta(hours=24)]):
        workbook.active.append(row)
    workbook.create_sheet("empty")
    workbook.save(tmp_path / "a.xlsx")
    assert tables.read_sheets(tmp_path / "a.xlsx") == {"Sheet": [(2, ["2020-01-02 00:00:00", "1.5", "", "24:00:00"])]}
    monkeypatch.setattr(tables, "MAX_WORKBOOK_CELLS", 3)
    with pytest.raises(InputError, match="limit of 3 cells"):
        tables.read_sheets(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="cannot be read as a workbook"):
        tables.read_sheets(saved(tmp_path, b"a,b", "b.xlsx"))


def test_json_is_nested_up_to_a_limit():
    assert parse_json('["' + "[" * 200 + '"]', "here") == ["[" * 200]
    with pytest.raises(InputError, match="here is nested deeper than the limit of 100"):
        parse_json("[" * 101 + "]" * 101, "here")
