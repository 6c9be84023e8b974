"""Whole corpora as they are published or recorded: their subtitles, speakers, splits and audio formats."""

import bz2
import sys

import av
import numpy as np
import openpyxl
import pytest
import soundfile

from resilient import InputError
from resilient.recipes import tts
from resilient.recipes.audio import load_corpus
from resilient.recipes.audio.clip import Clip, Refused
from resilient.recipes.audio.corpus import read_corpus
from resilient.recipes.audio.decode import BadAudio, decode
from resilient.recipes.audio.reading import Reading
from resilient.recipes.audio.speech_options import CorpusOptions

RATE = 8000
TWO = [("one & two", 0, 1), ("three", 1, 2.5)]
PAIR = [("one two", 0, None), ("three four", 0, None)]
VTT = "WEBVTT\n\n{}00:00.000 --> 00:01.000 align:start\n{}\n\n{}00:01.000 --> 00:02.500\n{}\n"
SRT = "1\n00:00:00,000 --> 00:00:01,000\n{}\n\n2\n00:00:01,000 --> 00:00:02,500\n{}\n"


def tone(seconds, hertz=440):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * RATE)) / RATE)).astype(np.float32)


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def make(folder, files):
    """A number stands for a recording of that many seconds."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            soundfile.write(path, tone(content), RATE)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def said(path, split="train", **options):
    entries = read_corpus(path, Reading(CorpusOptions(**options), split))
    return [entry.reason if isinstance(entry, Refused) else (entry.text, entry.start, entry.end) for entry in entries]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.vtt", VTT.format("x/0\n", "<v Ann>one &amp; two</v>", "NOTE a\nremark\n\nx/1\n", "<c.red>three</c>")),
        ("a.en-GB.vtt", VTT.format("", "one<00:00.500> &#38;\ntwo", "", "three")),
        ("a.vtt", VTT.format("", "one & two", "", "one & two\nthree")),
        ("subtitles/a.srt", SRT.format("{\\an8}<i>one &\n\ntwo</i>", '<font color="red">three</font>')),
        ("a.srt", SRT.format("one & two", "three").replace("\n\n", "\n")),
        ("a.txt", SRT.format("one & two", "three").replace("\n", "\r\n\r\n")),
        (
            "stm/all.stm",
            ";; x\na 1 s 0 1 <o,f0,male> one & two\na 1 s 1 2.5 three\na 1 - 2.5 3 IGNORE_TIME_SEGMENT_IN_SCORING",
        ),
        (
            "a.jsonl",
            '{"audio": "a", "duration": 1, "text": "one & two"}\n'
            '{"audio": "a", "offset": 1, "duration": 1.5, "text": "three"}',
        ),
    ],
    ids=range(8),
)
def test_timed_transcripts_give_only_what_is_said(tmp_path, name, content):
    assert said(make(tmp_path, {"sph/a.flac": 3, name: content})) == TWO


def test_a_cue_with_broken_times_is_reported(tmp_path):
    first, second = said(make(tmp_path, {"a.wav": 3, "a.srt": SRT.format("one", "two").replace("02,500", "?")}))
    assert first == ("one", 0, 1) and "1 of its cues" in second


@pytest.mark.parametrize(
    "files",
    [
        {
            "train/transcripts.txt": "u\tone two\nv\tthree four",
            "train/audio/1/2/u.flac": 1,
            "train/audio/3/4/v.flac": 1,
        },
        {"transcript/all.txt": "u one two\nv three four", "wav/s1/u.wav": 1, "wav/s2/v.wav": 1},
        {"list.csv": "file,text\ns1/u.wav,one two\ns2/u.wav,three four", "x/s1/u.wav": 1, "x/s2/u.wav": 1},
        {
            "t/u.txt": "one two",
            "t/v.txt": "three four",
            "u-mic1.wav": 1,
            "u-mic2.wav": 1,
            "v-mic1.wav": 2,
            "a.txt": "x",
        },
        {
            "train.txt": "train_1|one two\ntrain_2|three four",
            "val.txt": "train_1|no",
            "train_1.wav": 1,
            "train_2.wav": 1,
        },
        {"train-a/1.trans.txt": "u one two", "train-b/2.trans.txt": "v three four", "dev/3.trans.txt": "w no"}
        | {"train-a/u.flac": 1, "train-b/v.flac": 1, "dev/w.flac": 1},
        {"list.csv.bz2": bz2.compress(b"u.wav,one two\nv.wav,three four"), "u.wav": 1, "v.wav": 1},
    ],
    ids=range(7),
)
def test_a_folder_is_read_in_the_only_way_that_makes_sense(tmp_path, files):
    assert said(make(tmp_path, files)) == PAIR


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"u.txt": "one two", "u_dry.wav": 1, "u_wet.wav": 2}, {"audio_column": "dry"}),
        ({"u.txt": "one two", "u_part1.wav": 1, "u_part2.wav": 1}, {"audio_column": "part1"}),
        ({"u.en.txt": "one two", "u.de.txt": "eins zwei", "u.wav": 1}, {"text_column": "en.txt"}),
        ({"u.txt": "one two", "moods.csv": "file,label\nu.wav,glad", "u.wav": 1}, {"text_column": "txt"}),
    ],
)
def test_a_folder_with_two_sensible_readings_is_refused_with_the_key(tmp_path, files, options):
    with pytest.raises(InputError, match=f"recipe.{next(iter(options))}"):
        said(make(tmp_path, files))
    assert said(tmp_path, **options) == PAIR[:1]


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": b"u.wav,tr\xe8s", "test.csv": "v.wav,no"},
        {"train/u.txt": b"tr\xe8s", "train/u.wav": 1, "test/v.txt": "no"},
    ],
)
def test_a_training_split_that_cannot_be_read_is_not_replaced_by_another(tmp_path, files):
    with pytest.raises(InputError, match="recipe.encoding"):
        load_corpus(make(tmp_path, files | {"v.wav": 1}))


def test_a_link_to_its_own_folder_is_not_followed(tmp_path):
    (tmp_path / "train.csv").symlink_to(".")
    assert said(make(tmp_path, {"u.wav": 1, "u.txt": "one two"})) == PAIR[:1]


def test_one_microphone_is_read_and_its_recordings_without_a_transcript_are_listed(tmp_path):
    make(tmp_path, {"u.txt": "one two", "u_mic1.wav": 1, "u_mic2.wav": 1, "v_mic1.wav": 1})
    assert said(tmp_path) == [PAIR[0], ("", 0, None)] and said(tmp_path, audio_column="mic2") == PAIR[:1]


def test_a_name_that_two_recordings_have_is_not_guessed_at(tmp_path):
    files = {"list.tsv": "u\tone two\nv\tthree four", "a/u.wav": 1, "a/v.wav": 1, "b/v.wav": 1}
    first, second = said(make(tmp_path, files))
    assert first == PAIR[0] and "a/v.wav or" in second


def test_a_missing_recording_is_not_replaced_by_a_namesake(tmp_path):
    make(tmp_path, {"list.csv": "u.wav,one two\nv.wav,three four", "u.wav": 1, "old/v.wav": 1})
    assert read_corpus(tmp_path / "list.csv")[1].path == str(tmp_path / "v.wav")


def test_another_encoding_is_read_only_when_named(tmp_path):
    make(tmp_path, {"metadata.csv": "u|привет мир".encode("cp1251"), "u.wav": 1})
    with pytest.raises(InputError, match="recipe.encoding="):
        said(tmp_path)
    assert said(tmp_path, encoding="cp1251") == [("привет мир", 0, None)]


def test_the_sheet_that_lists_audio_is_read(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Recorded in May"])
    sheet = book.create_sheet("clips")
    for row in [("File", "Start", "End", "Text"), *(("a.wav", start, end, text) for text, start, end in TWO)]:
        sheet.append(row)
    book.save(make(tmp_path, {"a.wav": 3}) / "list.xlsx")
    assert said(tmp_path) == TWO
    book.copy_worksheet(sheet)
    book.save(tmp_path / "list.xlsx")
    with pytest.raises(InputError, match="'clips' and the sheet 'clips Copy'"):
        said(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": "a.wav," * 600 + "b"},
        {"manifest.json": '[{"a":' * 60 + "1" + "}]" * 60},
        {"d/" * 40 + "u.txt": "one"},
        {"train/" * 40 + "u.txt": "one"},
    ],
    ids=range(4),
)
def test_what_passes_a_limit_is_refused(tmp_path, files):
    with pytest.raises(InputError, match="limit"):
        said(make(tmp_path, files))


@pytest.mark.parametrize(
    "files",
    [
        {"list.csv": "path,client_id,text\nu.wav,ann,one\nv.wav,bob,two"},
        {"list.txt": "u.wav|ann|one two\nv.wav|bob|three four"},
        {"wav.scp": "u u.wav\nv v.wav", "text": "u one\nv two", "utt2spk": "u ann\nv bob"},
        {"ann/ann_1.wav": 1, "ann/ann_1.lab": "one", "bob/bob_1.wav": 1, "bob/bob_1.lab": "two"},
        {"u.vtt": VTT.format("", "<v ann>one", "", "<v bob>two")},
    ],
    ids=range(5),
)
def test_tts_warns_of_several_speakers(tmp_path, caplog, files):
    make(tmp_path, files if "ann/ann_1.wav" in files else files | {"u.wav": 3, "v.wav": 1})
    tts.build(tmp_path, val_share=0, width=8)
    assert "2 speakers ('ann', 'bob')" in caplog.text


def test_a_recipe_of_ones_own_gets_waveforms_texts_and_speakers(tmp_path):
    rows = "file,who,text,split\nu.wav,ann,one,train\nv.wav,bob,two,test\ngone.wav,ann,three,train"
    make(tmp_path, {"list.csv": rows, "u.wav": 1, "v.wav": 2})
    corpus = load_corpus(tmp_path, test_data=tmp_path, sample_rate=22050, speaker_column="who")
    assert (corpus.train.texts, corpus.val, corpus.test.speakers) == (["one"], None, ["bob"])
    waveform = corpus.test[0]["waveform"]
    assert waveform.shape == (44100,) and pitch(waveform.numpy(), 22050) == 440
    assert "missing" in corpus.left_out[0][1]
    assert any("with commas" in line and "speaker from 'who'" in line for line in corpus.overview)
    with pytest.raises(InputError, match="no key n_mels"):
        load_corpus(tmp_path, n_mels=3)


def encode(path, container, codec):
    """A second at 440 Hz, and then one at 880 Hz."""
    frame = av.AudioFrame.from_ndarray(np.append(tone(1), tone(1, 880))[None], "flt", "mono")
    frame.sample_rate, frame.pts = RATE, 0
    with av.open(str(path), "w", container, options={"movflags": "faststart"} if container == "mp4" else {}) as file:
        stream = file.add_stream(codec, 48000, layout="stereo")
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return str(path)


@pytest.mark.parametrize(("name", "container", "codec"), [("a.m4a", "mp4", "aac"), ("a.wav", "webm", "libopus")])
def test_ffmpeg_decodes_what_libsndfile_cannot_whatever_its_name(tmp_path, name, container, codec):
    path = encode(tmp_path / name, container, codec)
    assert [pitch(*decode(Clip(path, "", start, start + 0.5), 9)) for start in (0.25, 1.25)] == [440, 880]
    assert len(decode(Clip(path), 9)[0]) == pytest.approx(96000, abs=1024)


def test_what_ffmpeg_cannot_decode_is_explained(tmp_path, monkeypatch):
    path = encode(tmp_path / "a.m4a", "mp4", "aac")
    content = (tmp_path / "a.m4a").read_bytes()
    files = {"cut.m4a": content[: len(content) // 2], "lfs.wav": "version https://git-lfs.github.com/spec/v1"}
    make(tmp_path, files | {"playlist.m4a": "ffconcat version 1.0\nfile a.m4a\n"})
    for name, reason in {"cut.m4a": "truncated|damaged", "lfs.wav": "lfs pull", "playlist.m4a": "no audio"}.items():
        with pytest.raises(BadAudio, match=reason):
            decode(Clip(str(tmp_path / name)), 9)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(BadAudio, match="M4A.* pip install av"):
        decode(Clip(path), 9)
