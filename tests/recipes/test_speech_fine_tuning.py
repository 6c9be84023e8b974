"""Taking over another run's alphabet and settings, and what the user is told about the data."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from resilient import InputError
from resilient.recipes.asr import build
from resilient.recipes.audio.clip import Clip
from resilient.recipes.audio.overview import unlikely_transcripts
from resilient.recipes.audio.text import Vocabulary

TINY = {"sample_rate": 8000, "n_fft": 320, "hop_length": 160, "n_mels": 22, "width": 8, "gating_width": 8}
TINY |= {"layers": 1, "subsampling": 2, "subsampling_channels": 2, "kernel_size": 3, "val_share": 0}


@pytest.fixture
def corpus(tmp_path):
    for seed, name in enumerate("abc"):
        soundfile.write(tmp_path / f"{name}.wav", np.random.default_rng(seed).uniform(-0.3, 0.3, 16000), 8000)

    def write(name, *rows):
        keys = ("audio_filepath", "text", "offset", "duration")
        (tmp_path / name).write_text("".join(json.dumps(dict(zip(keys, row))) + "\n" for row in rows))
        return tmp_path / name

    return write


def saved(recipe):
    return json.loads(json.dumps(recipe.metadata))


@given(st.text(), st.text())
def test_old_letters_keep_their_numbers_also_once_saved(old, new):
    before = Vocabulary([old])
    after = Vocabulary(Vocabulary([new], before.characters).characters)
    assert after.encode(old) == before.encode(old) and after.decode(after.encode(new)) == new


def test_fine_tuning_keeps_the_settings_and_the_rows_and_adds_new_letters(corpus, caplog):
    old = build(corpus("old.jsonl", ("a.wav", "bcd")), **TINY)
    new = build(corpus("new.jsonl", ("b.wav", "abe")), previous=saved(old), sample_rate=16000, dropout=0.3)
    assert "recipe.sample_rate=8000 (not 16000)" in caplog.text and "dropout" not in caplog.text
    assert new.metadata["characters"] == "bcdae" and '"ae" are new' in new.overview[1]
    assert new.metadata["options"] == old.metadata["options"] | {"dropout": 0.3, "val_share": 0.05}
    new.model.load_state_dict(new.adapt(old.model.state_dict()))
    inputs = new.train_data[0]["mel"][None], torch.tensor(new.train_data.lengths)
    among_old_letters = new.model.eval()(*inputs)[0][..., :4].log_softmax(2)
    torch.testing.assert_close(among_old_letters, old.model.eval()(*inputs)[0])


def test_weights_of_another_recipe_are_refused_and_bare_weights_are_warned_of(corpus, caplog):
    data = corpus("m.jsonl", ("a.wav", "ab"))
    for previous in ({}, {"options": {"reduction": 4}, "characters": "ab"}):
        with pytest.raises(InputError, match="another recipe"):
            build(data, previous=previous)
    recipe = build(data, **TINY)
    assert recipe.adapt(recipe.model.state_dict()).keys() == recipe.model.state_dict().keys()
    assert "alphabet and features are unknown" in caplog.text


def test_the_meaning_changes_with_the_alphabet_and_the_features_alone(corpus):
    def meaning(text, **options):
        recipe = build(corpus("m.jsonl", ("a.wav", text)), **TINY | options)
        return [recipe.metadata[key] for key in recipe.meaning]

    assert meaning("ab") == meaning("baa", dropout=0.3)
    assert meaning("ac") != meaning("ab") != meaning("ab", hop_length=80)


def test_the_overview_opens_with_the_hours_the_alphabet_and_a_clip(corpus, caplog, tmp_path):
    train, val = corpus("m.jsonl", ("a.wav", "one", 0.5, 1), ("b.wav", "no")), corpus("v.jsonl", ("c.wav", "no"))
    assert build(train, val, **TINY).overview[:3] == [
        "Read 2 clips (0.00 hours, or 3.0 s) for training, 1 clip (0.00 hours, or 2.0 s) for validation.",
        'Alphabet of 3 characters: "eno"',
        f'Clip {tmp_path}/a.wav[0.5:1.5] (1.00 s): "one"',
    ]
    assert not caplog.text


def test_audio_in_both_training_and_validation_is_warned_of(corpus, caplog, tmp_path):
    shutil.copy(tmp_path / "b.wav", tmp_path / "copy.wav")
    (tmp_path / "link.wav").symlink_to(tmp_path / "a.wav")
    train = corpus("m.jsonl", ("a.wav", "a", 0, 1), ("b.wav", "b"))
    val = corpus("v.jsonl", ("a.wav", "a", 0.9, 1), ("c.wav", "b"), ("link.wav", "x", 0.1, 1), ("copy.wav", "b"))
    build(train, val, **TINY)
    assert f"2 of 4 validation clips, such as {tmp_path}/link.wav" in caplog.text


def test_a_transcript_far_too_long_for_its_audio_is_warned_of(corpus, caplog):
    build(corpus("m.jsonl", ("a.wav", "ab" * 20), ("b.wav", "ab" * 45)), **TINY | {"hop_length": 80})
    assert "far too long for its audio in 1 clip. The worst has 45 characters a second" in caplog.text


def test_class_numbers_and_ids_in_transcripts_are_doubted():
    def doubts(*texts):
        return list(unlikely_transcripts("data", [(Clip(f"/u{n}.wav", text), 1.0) for n, text in enumerate(texts)]))

    assert "hold no letter" in doubts("0", "1", "yes")[0]
    assert "name of their audio file" in doubts("u0 one two", "U1 three")[0]
    assert not doubts("u0", "u1") and not doubts("one", "2", "three")
