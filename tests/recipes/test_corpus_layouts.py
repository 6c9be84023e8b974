"""Other people's layouts: each is read rightly, or refused with the option that settles it."""

import csv
import gzip
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from resilient import InputError
from resilient.recipes.audio.clip import Refused
from resilient.recipes.audio.corpus import read_corpus
from resilient.recipes.audio.dataset import load_splits
from resilient.recipes.audio.decode import decode
from resilient.recipes.audio.reading import Reading
from resilient.recipes.audio.segments import parse_seconds
from resilient.recipes.audio.speech_options import CorpusOptions, SpeechOptions

WHOLE = [("x.wav", "good day", 0, None), ("y.wav", "see you", 0, None)]
CUT = [("talk.wav", "good day", 0, 1.5), ("talk.wav", "see you", 2, 3)]
NOISE = np.random.default_rng(0).uniform(-0.3, 0.3, (32000, 2))


def record(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, samples in {"x": NOISE[:12000, 0], "y": NOISE[:8000, 1], "talk": NOISE}.items():
        soundfile.write(folder / f"{name}.wav", samples, 8000)
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return record(tmp_path_factory.mktemp("layouts"))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(path, split="train", **options):
    entries = read_corpus(path, Reading(CorpusOptions(**options), split))
    return [e.reason if isinstance(e, Refused) else (e.path.split("/")[-1], e.text, e.start, e.end) for e in entries]


@pytest.mark.parametrize(
    "content",
    [
        "x.wav|good day|1.50\ny.wav|see you|1.00",
        "x.wav\t1,5\tgood day\ny.wav\t1,0\tsee you",
        "x|ann|good day\ny|bob|see you",
        "u_1|x.wav|good day|en|3\nu_2|y.wav|see you|en|4",
        "x.wav good day\ny.wav see you",
        ",id,file_path,text\n0,y,x.wav,good day\n1,x,y.wav,see you",
        "ID,duration,wav,spk_id,wrd\n1,1.5,$data_root/x.wav,s,good day\n2,1,{data_root}/y.wav,s,see you",
        "Aufnahmen, Mai\nDatei;Satz;Dauer\nx.wav;good day;1,5\ny.wav;see you;1",
        "path,text,down_votes,up_votes,start_date\nx.wav,good day,0,1,2020-01-02\ny.wav,see you,0,1,2020-01-03",
        "path,start,end,text\nx.wav,61.0,62.5,good day\ny.wav,70,71,see you",
        "path,text,split\nx.wav,good day,train\ntalk.wav,no,test\ny.wav,see you,train",
        lines({"audio": {"path": "x.wav"}, "txt": "good day"}, {"audio": {"path": "y.wav"}, "txt": "see you"}),
        lines({"u1": {"wav": "x.wav", "words": "good day"}, "u2": {"wav": "y.wav", "words": "see you"}}),
    ],
)
def test_the_audio_and_the_text_are_found_in_any_column(home, content):
    assert read(write(home, {"index.txt": content})) == WHOLE


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("start,end", "0,1.5", "2,3"),
        ("Begin Time,Stop Time", "0:00,0:01.5", '"00:00:02,000",00:00:03'),
        ("segmentStartMs,segmentEndMs", "0,1500", "2000,3000"),
        ("from (ms),duration (s)", "0,1.5", "2000,1"),
        ("start_ms,end_ms", '0,"1,500"', "2 000,3 000"),
        ("start (minutes),end (minutes)", "0,0.025", "0.0333333333333,0.05"),
        ("tmin,tmax", "0s,1500ms", "2,3"),
        ("offset,duration", "0,1.5", "2,1"),
        ("start_sample,end_sample", "0,12000", "16000,24000"),
        ("start_offset,end_offset", "0,1.5", "2,3"),
        ("offset,duration", ",1.5", "2,1"),
        ("duration,start,stop", "1.5,0,12000", "1,16000,24000"),
    ],
)
def test_times_are_read_under_their_usual_names_and_units(home, header, first, second):
    content = f"file,{header},text\ntalk.wav,{first},good day\ntalk.wav,{second},see you"
    assert read(write(home, {"index.csv": content})) == CUT


def timed(header, first="0,1.5", second="2,3"):
    return f"{header}\ntalk.wav,{first},good day\ntalk.wav,{second},see you"


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("path,start,end,text\ntalk.wav,0,4000,no", {"time_unit": "samples"}, [("talk.wav", "no", 0, 0.5)]),
        (timed("path,start,end,text", "0,1500", "2000,3000"), {"time_unit": "ms"}, CUT),
        ("path,text,transcript\nx.wav,good day,bonjour", {"text_column": "text"}, WHOLE[:1]),
        ("path,wav,text\ny.wav,x.wav,good day", {"audio_column": "wav"}, WHOLE[:1]),
        ("x|good day|bonjour, vous\ny|see you|au revoir", {"text_column": 2}, WHOLE),
        ("talk A 0.0 1.5 good day\ntalk A 2.0 1.0 see you", {"start_column": 3, "duration_column": 4}, CUT),
        (timed("path,von,bis,text"), {"start_column": "von", "end_column": "BIS"}, CUT),
        (timed("path,start,bis,text"), {"end_column": "bis"}, CUT),
        (timed("path,onset,offset,text"), {"start_column": "onset", "end_column": "offset"}, CUT),
        (timed("", second="2,1"), {"start_column": 2, "duration_column": 3}, CUT),
        ("path,t0,t1,text\ntalk.wav,2,3,see you", {"start_column": "t0", "end_column": "t1"}, CUT[1:]),
        ("path,t0,t1,text\nx.wav,0.2,1,good day", {"ignore_columns": ["t0", "t1"]}, WHOLE[:1]),
        ("file,said,meant\nx.wav,good day,hi there\ny.wav,see you,so long", {"text_column": "said"}, WHOLE),
        ("file,label,notes\nx.wav,glad,good day\ny.wav,sad,see you", {"text_column": "notes"}, WHOLE),
        ("x.wav|good day|Ann Lee\ny.wav|see you|Bob Ray", {"text_column": 2}, WHOLE),
        ("noisy,clean,text\ny.wav,x.wav,good day", {"audio_column": ["dry", "clean"]}, WHOLE[:1]),
    ],
)
def test_what_is_open_to_two_readings_is_refused_with_the_option_that_settles_it(home, content, options, expected):
    path = write(home, {"index.csv": content})
    with pytest.raises(InputError, match=f"index.csv: .*recipe.{next(iter(options))}="):
        read(path)
    assert read(path, **options) == expected


def test_a_column_that_is_not_there_is_named_with_those_that_are(home):
    with pytest.raises(InputError, match="no column 'said' for recipe.text_column. Its columns are 'path', 'text'"):
        read(write(home, {"index.csv": "path,text\nx.wav,a"}), text_column="said")


def test_numbers_that_only_fit_as_a_start_and_a_duration_are_warned_of(home):
    (clip,) = read_corpus(write(home, {"index.csv": "path,p,q,text\ntalk.wav,2,1,a"}), reading := Reading())
    assert clip.end is None and "'p'" in reading.warnings[0] and "recipe.duration_column=" in reading.warnings[0]


def test_contradicting_rows_are_warned_of(home, caplog):
    path = write(home, {"index.csv": "path,text\nx.wav,good day\nx.wav,see you"})
    load_splits(path, None, None, SpeechOptions(), str, lambda *_: None)
    assert 'has "good day" and "see you"' in caplog.text


@pytest.mark.parametrize("names", ["01", "12", "AB"])
def test_each_side_of_a_call_is_heard_alone(home, names):
    clips = read_corpus(write(home, {"index.csv": f"path,channel,text\ntalk.wav,{names[0]},a\ntalk.wav,{names[1]},b"}))
    np.testing.assert_allclose(np.stack([decode(clip, 9)[0] for clip in clips], 1), NOISE, atol=1e-4)


@given(st.integers(0, 10**8))
def test_a_time_is_the_same_in_every_spelling(ms):
    clock = f"{ms // 3600000}:{ms // 60000 % 60:02}:{ms // 1000 % 60:02},{ms % 1000:03}"
    for written in (clock, f"{ms}ms", f"{ms / 1000} s", str(ms / 1000).replace(".", ",")):
        assert parse_seconds(written) == pytest.approx(ms / 1000, abs=1e-6)


def test_segments_may_be_nested_in_their_recording(home):
    segments = [{"begin_time": start, "end_time": end, "text": text} for _, text, start, end in CUT]
    assert read(write(home, {"index.json": lines({"audios": [{"path": "talk.wav", "segments": segments}]})})) == CUT


def test_lhotse_gives_a_clip_for_each_supervision(tmp_path):
    recording = {"id": "r", "sources": [{"type": "file", "channels": [0, 1], "source": "talk.wav"}]}
    piped = {"sources": [{"type": "command", "channels": [0, 1], "source": "cat talk.wav"}]}
    said = [{"recording_id": "r", "start": a, "duration": b - a, "channel": 1, "text": text} for _, text, a, b in CUT]
    files = {"recordings.jsonl.gz": lines(recording), "supervisions.jsonl.gz": lines(*said)}
    write(record(tmp_path), {name: gzip.compress(content.encode()) for name, content in files.items()})
    assert read(tmp_path) == CUT and read_corpus(tmp_path)[0].channel == 1
    cuts = [{"start": 0.5, "duration": 3, "supervisions": said, "recording": item} for item in (recording, piped)]
    first, second, *refused = read(write(tmp_path, {"cuts.jsonl": lines(*cuts, {"type": "MixedCut"})}))
    assert (first[2:], second[2:]) == ((0.5, 2), (2.5, 3.5))
    assert "never run" in refused[0] and "MixedCut" in refused[2]
    with pytest.raises(InputError, match="recordings.jsonl"):
        read(write(tmp_path, {"alone.jsonl": lines(*said)}))


def test_parquet_shards_give_the_embedded_audio_of_the_split_that_is_wanted(home, tmp_path):
    (tmp_path / "data").mkdir()
    for shard, name in {"train-0-of-2": "x", "train-1-of-2": "y", "validation-0-of-1": "talk"}.items():
        row = {"file": "/gone/a.wav", "audio": {"bytes": (home / f"{name}.wav").read_bytes(), "path": "a.wav"}}
        table = pyarrow.Table.from_pylist([row | {"sentence": name}])
        pyarrow.parquet.write_table(table, tmp_path / f"data/{shard}.parquet")
    splits = load_splits(tmp_path, tmp_path, None, SpeechOptions(), str, lambda *_: None)
    assert [clip.text for clip in splits.train.clips + splits.val.clips] == ["x", "y", "talk"]
    assert splits.train.sample_name(1) == f"{tmp_path}/data/train-1-of-2.parquet, row 1"
    np.testing.assert_allclose(decode(splits.train.clips[1], 9)[0], NOISE[:8000, 1], atol=1e-4)
    with pytest.raises(InputError, match="cut.parquet is damaged"):
        read(write(tmp_path, {"cut.parquet": b"PAR1"}))


def test_a_folder_of_splits_never_trains_on_the_test(tmp_path):
    write(record(tmp_path / "train"), {"metadata.csv": "file_name,text\nx.wav,good day\ny.wav,see you"})
    write(record(tmp_path / "test"), {"talk.lab": "held out"})
    assert read(tmp_path) == WHOLE and read(tmp_path, "test")[0][:2] == ("talk.wav", "held out")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"x.lab": "good\r\nday", "y.TXT": "see you".encode("utf-16"), "speakers.csv": "id,age\n1,30"}, WHOLE),
        ({"txt/x.txt": "good day", "y.normalized.txt": "see you", "y.original.txt": "C U"}, WHOLE),
        ({"talk.txt": "0.0\t1.5\tgood day\n2.0\t3.0\tsee you"}, CUT),
        ({"talk.srt": "1\n00:00:00,000 --> 00:00:01,500\n<i>good</i>\nday\n\n2\n0:02.0 --> 0:03.0\nsee you"}, CUT),
    ],
)
def test_a_transcript_may_lie_in_a_file_named_like_its_recording(tmp_path, files, expected):
    write(record(tmp_path), files)
    assert [clip for clip in read(tmp_path) if clip[1]] == expected


@pytest.mark.parametrize("one_cell", [False, True])
def test_kaldi_and_librispeech_files_may_be_quoted_by_a_spreadsheet(home, tmp_path, one_cell):
    def saved(*rows):
        cells = [[" ".join(row)] for row in rows] if one_cell else rows
        csv.writer(out := io.StringIO(), delimiter="\t").writerows(cells)
        return out.getvalue().encode("utf-8-sig")

    texts = saved(("x", 'say "yes"'), ("y", "well, no"))
    files = {"wav.scp": saved(("r", str(home / "talk.wav"))), "text": texts}
    write(tmp_path / "kaldi", files | {"segments.txt": saved(("x", "r", "0", "1.5"), ("y", "r", "2", "3"))})
    assert read(tmp_path / "kaldi") == [("talk.wav", 'say "yes"', 0, 1.5), ("talk.wav", "well, no", 2, 3)]
    assert [clip[1] for clip in read(write(tmp_path, {"1-2.trans.txt": texts}))] == ['say "yes"', "well, no"]


def test_sidecars_that_differ_are_not_guessed_at(tmp_path):
    write(record(tmp_path), {"x.lab": "g uh d", "x.txt": "good day"})
    with pytest.raises(InputError, match="recipe.text_column="):
        read(tmp_path)
    assert WHOLE[0] in read(tmp_path, text_column="txt")


@pytest.mark.parametrize(
    "files",
    [
        {"wav.scp": "x x.wav\ny y.wav\n", "text": "x\tgood day\t1.5\ny\tsee you\t1.0\n"},
        {"wav.scp": "x x.wav\ny y.wav\n", "text": "x\tspk1\tgood day\ny\tspk2\tsee you\n"},
        {"1.trans.txt": "x good day\t1.5\ny see you\t1.0\n"},
        {"list.txt": "x.wav 1.50 good day\ny.wav 1.00 see you\n"},
    ],
)
def test_another_column_does_not_join_the_transcript(tmp_path, files):
    assert read(write(record(tmp_path), files)) == WHOLE


def test_a_number_that_may_begin_the_transcripts_is_not_dropped_in_silence(tmp_path):
    path = write(record(tmp_path), {"list.txt": "x.wav 12:30 good day\ny.wav 7.5 see you\n"})
    with pytest.raises(InputError, match=r"first word of each transcript.*ignore_columns=\[2\]"):
        read(path)
    assert read(path, ignore_columns=[2]) == WHOLE
    write(tmp_path, {"list.txt": "x.wav\t12:30 good day\ny.wav\t7.5 see you\n"})
    assert [clip[1] for clip in read(path)] == ["12:30 good day", "7.5 see you"]


def test_times_in_a_plain_line_do_not_join_the_transcript(tmp_path):
    path = write(record(tmp_path), {"list.txt": "talk.wav 0.0 1.5 good day\ntalk.wav 2.0 3.0 see you\n"})
    with pytest.raises(InputError, match="start_column"):
        read(path)
    assert read(path, start_column=2, end_column=3) == CUT
    write(tmp_path, {"talk.txt": "[00:00.000 --> 00:01.500]  good day\n[00:02.000 --> 00:03.000]  see you\n"})
    assert [clip for clip in read(tmp_path) if clip[1]] == CUT


def test_arrow_shards_are_read_without_their_cached_copies(home, tmp_path, monkeypatch):
    monkeypatch.setenv("RESILIENT_CACHE", str(tmp_path / ".cache"))
    table = pyarrow.table({"audio": [{"bytes": (home / "x.wav").read_bytes()}], "text": ["good day"]})
    for name in ("data-00000-of-00001.arrow", "cache-01ab.arrow"):
        with pyarrow.ipc.new_stream(str(tmp_path / name), table.schema) as writer:
            writer.write_table(table)
    assert [clip[1] for clip in read(tmp_path)] == ["good day"]
