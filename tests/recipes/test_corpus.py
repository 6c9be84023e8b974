import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resilient import InputError
from resilient.recipes.audio.clip import Clip, Refused
from resilient.recipes.audio.corpus import read_corpus

PAIRS = [("a.wav", 'he said, "go'), ("b.wav", "très; 真っ昼間")]
LJSPEECH = 'a|he said, "go\nb|très; 真っ昼間\n'
MANIFEST = "".join(json.dumps({"audio_filepath": f"wavs/{n}", "text": t}, ensure_ascii=False) + "\n" for n, t in PAIRS)
COMMON_VOICE = "client_id\tpath\tsentence\tage\n" + "".join(f"\t{name}\t{text}\t\n" for name, text in PAIRS)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return with_audio(tmp_path_factory.mktemp("corpus"))


@pytest.fixture
def folder(tmp_path):
    return with_audio(tmp_path)


def with_audio(folder):
    (folder / "wavs").mkdir()
    for name, _ in PAIRS:
        (folder / "wavs" / name).touch()
    return folder


def read(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_corpus(folder / name)


def clips(folder, pairs=PAIRS):
    return [Clip(str(folder / "wavs" / name), text) for name, text in pairs]


def spreadsheet(rows, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
def test_encodings_and_line_ends_do_not_matter(home, encoding, newline):
    for name, content in {"m.csv": LJSPEECH, "m.json": MANIFEST, "m.tsv": COMMON_VOICE}.items():
        assert read(home, name, content.replace("\n", newline).encode(encoding)) == clips(home)


@pytest.mark.parametrize(
    "content",
    [
        'a|raw|he said, "go\nb|très; 真っ昼間|\n',
        'wavs/a.wav|he said, "go|0\nwavs\\b.wav|très; 真っ昼間|1\n',
        "ID|Text\n" + LJSPEECH + "||\n",
        "My recordings\n\n" + COMMON_VOICE.replace("path", " PATH ").replace("sentence", "Sentence"),
        spreadsheet([("File Name", "Transcription"), *PAIRS], delimiter=";"),
        spreadsheet([("path", "sentence"), *PAIRS], delimiter="\t"),
        spreadsheet(PAIRS),
        spreadsheet(PAIRS, delimiter="|", quoting=csv.QUOTE_ALL),
        MANIFEST.replace('"text"', '"duration": -3, "Text"'),
        json.dumps([json.loads(line) for line in MANIFEST.splitlines()], indent=2),
    ],
)
def test_other_ways_of_saving_give_the_same_clips(home, content):
    assert read(home, "index.txt" if content[0] != "[" else "index.json", content) == clips(home)


def test_an_unclosed_quote_stays_on_its_line(home):
    assert [clip.text for clip in read(home, "m.csv", 'a|"one\nb|two"\na|"three"\n')] == ['"one', 'two"', '"three"']


def test_a_quoted_cell_may_hold_line_breaks(home):
    pairs = [("a.wav", 'one\n2\n"three"'), ("b.wav", "four\nfive")]
    assert read(home, "m.csv", spreadsheet(pairs, delimiter="|")) == clips(home, pairs)


def test_paths_may_start_from_a_parent_folder(folder):
    assert read(folder, "lists/2024/m.json", MANIFEST) == clips(folder)


@pytest.mark.parametrize(
    ("name", "content", "broken"),
    [
        ("m.json", MANIFEST, '{"audio_filepath": "a.wav", "text": "cut'),
        ("m.json", MANIFEST, '{"text": "no audio"}'),
        ("m.json", MANIFEST, '{"audio_filepath": "a.wav", "text": ["a"]}'),
        ("m.json", MANIFEST, '{"audio_filepath": "a.wav", "offset": NaN}'),
        ("m.json", MANIFEST, "[" * 5000),
        ("m.csv", LJSPEECH, "no delimiter"),
        ("m.csv", LJSPEECH, "a|b|c|d"),
        ("m.csv", spreadsheet([("path", "text"), *PAIRS]), "a.wav,one, two"),
    ],
    ids=range(8),
)
def test_a_broken_line_is_reported_by_number_and_costs_only_itself(home, name, content, broken):
    *good, bad = read(home, name, f"{content}\n{broken}\n")
    assert good == clips(home)
    assert isinstance(bad, Refused) and bad.name == f"{home / name}:{len(content.splitlines()) + 2}"


def test_duration_counts_only_beside_an_offset(home):
    rows = [{"duration": 9}, {"offset": 1.5, "duration": 2}]
    content = "\n".join(json.dumps({"audio_filepath": "a.wav", "text": 7, **row}) for row in rows)
    assert [(c.text, c.start, c.end) for c in read(home, "m.json", content)] == [("7", 0, None), ("7", 1.5, 3.5)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        ("a|one\nb|très\n".encode("cp1252"), "m.csv is not text in UTF-8.* recipe.encoding="),
        (b"a|" + b"x" * 10**6, "m.csv line 1 .* limit"),
        (b"date,load\n2020-01-01,3\n", "is not a corpus index"),
        (b"path,text,Text\na,b,c\n", "names the column 'text' twice"),
        (b"path,text\n", "lists no clips"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_read_names_the_cause(home, content, message):
    with pytest.raises(InputError, match=message):
        read(home, "m.csv", content)


def test_kaldi_segments_are_read_and_a_pipe_is_never_run(folder):
    (folder / "wav.scp").write_text(f"r1\twavs/a.wav\nr2 touch {folder}/ran |\n")
    (folder / "segments").write_text("u1 r1 0.5 1.25\nu2\tr1\t2\t-1\nu3 r2 0 1\nu4 r9 0 1\nu5 r1 0\nu6 r1 0 1\n")
    (folder / "text").write_text("u1\tone two\nu2  three\nu3 x\nu4 x\nu5 x\nu6 x\nu6 y\nu7 x\n")
    first, second, *refused = read_corpus(folder)
    path = str(folder / "wavs/a.wav")
    assert (first, second) == (Clip(path, "one two", 0.5, 1.25), Clip(path, "three", 2.0, None))
    causes = ["pipe", "no line for r9", "utterance recording start end", "text:7 repeats", "no line for u7"]
    assert all(cause in entry.reason for cause, entry in zip(causes, refused, strict=True))
    assert not (folder / "ran").exists()


def test_librispeech_is_found_at_any_depth_and_through_links(tmp_path):
    chapter = tmp_path / "disk/19/198"
    chapter.mkdir(parents=True)
    (chapter / "19-198-0.flac").touch()
    (chapter / "19-198.trans.txt").write_text("19-198-0 IT'S HERE\n")
    (chapter / "loop").symlink_to(tmp_path / "disk")
    (tmp_path / "all").mkdir()
    (tmp_path / "all/train").symlink_to(tmp_path / "disk")
    path = str(tmp_path / "all/train/19/198/19-198-0.flac")
    assert read_corpus(tmp_path / "all") == [Clip(path, "IT'S HERE", speaker="19")]


def test_a_folder_with_several_indexes_is_not_guessed_at(folder):
    read(folder, "dev.json", MANIFEST)
    assert read_corpus(folder) == clips(folder)
    read(folder, "copy.csv", LJSPEECH)
    (folder / "speakers.csv").write_text("id,age\n1,30")
    assert read_corpus(folder) == clips(folder)
    (folder / "copy.csv").unlink()
    read(folder, "other.json", MANIFEST.replace("said", "says"))
    with pytest.raises(InputError, match="dev.json, other.json.* recipe.data"):
        read_corpus(folder)
    read(folder, "metadata.csv", "a|one\n")
    assert read_corpus(folder) == clips(folder, [("a.wav", "one")])


letters = st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff")
texts = st.lists(st.text(letters | st.sampled_from('",;\u2028'), min_size=1).map(str.strip).filter(bool), min_size=1)


@given(texts, st.booleans(), st.sampled_from(",;"))
def test_any_text_survives_a_manifest_and_a_spreadsheet(home, texts, escaped, delimiter):
    pairs = [("a.wav", text) for text in texts]
    lines = [json.dumps({"audio_filepath": "wavs/a.wav", "text": text}, ensure_ascii=escaped) for text in texts]
    assert read(home, "m.jsonl", "\n".join(lines)) == clips(home, pairs)
    assert read(home, "m.csv", spreadsheet([("path", "text"), *pairs], delimiter=delimiter)) == clips(home, pairs)


pieces = ["a", "|", "\t", ",", '"', "\n", "{", "}", "[", " ", ":", "path", "text", '"audio":', "1e999", "~", "\\u0000"]


@given(st.binary() | st.lists(st.sampled_from(pieces), min_size=5).map("".join))
def test_any_bytes_give_entries_or_a_message_of_one_line(home, content):
    for name in ("m.csv", "m.json", "kaldi/wav.scp", "x.trans.txt"):
        try:
            assert all(isinstance(entry, Clip | Refused) for entry in read(home, name, content))
        except InputError as error:
            assert name in str(error) and "\n" not in str(error)


@pytest.mark.parametrize(
    ("path", "count", "first"),
    [
        ("ljspeech", 8, "Printing, in the only sense"),
        ("ljspeech/metadata_32.csv", 32, "Printing, in the only sense"),
        ("librispeech", 3, "IT WAS THE FIRST"),
        ("common_voice/assembled.tsv", 4, "no"),
        ("nemo_an4/tests/data/asr/an4_train.json", 30, "stop"),
    ],
)
def test_public_corpora_are_read(shared_data, path, count, first):
    entries = read_corpus(shared_data / path)
    assert len(entries) == count and entries[0].text.startswith(first)
    assert all(Path(entry.path).is_file() for entry in entries)
