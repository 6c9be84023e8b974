import json
import math
from dataclasses import asdict
from importlib.resources import files

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from resilient import InputError
from resilient.recipes.asr import build
from resilient.recipes.asr.asr_options import Options
from resilient.recipes.asr.augment import change_voice, spec_augment, stretch
from resilient.recipes.asr.ctc import ctc_loss, greedy_decode
from resilient.recipes.asr.model import Recogniser, SummaryMixing
from resilient.recipes.asr.spelling import MelSpeller
from resilient.recipes.asr.transcriber import Transcriber, Transcript
from resilient.recipes.audio.text import Vocabulary

TINY = {"sample_rate": 8000, "n_fft": 320, "hop_length": 160, "n_mels": 22, "width": 32, "gating_width": 16}
TINY |= {"layers": 1, "subsampling_channels": 4, "kernel_size": 3, "val_share": 0}
HERTZ = {"a": 300, "Б": 900, "真": 2500, " ": 0}
TEXTS = ["aБ", "真a", "Б 真", "a真Б"]


def write_corpus(folder, texts, audio=None):
    rows = []
    for index, (text, sounds) in enumerate(zip(texts, audio or texts)):
        hertz = np.repeat([HERTZ[sound] for sound in sounds], 1600)
        soundfile.write(folder / f"{index}.wav", 0.3 * np.sin(np.cumsum(2 * np.pi * hertz / 8000)), 8000)
        rows.append({"audio_filepath": f"{index}.wav", "text": text})
    return write_manifest(folder / "train.jsonl", rows)


def write_manifest(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def batch_of(recipe):
    return recipe.collate(list(recipe.train_data))


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("tones"), TEXTS)


@pytest.fixture(scope="module")
def trained(manifest):
    torch.manual_seed(0)
    recipe = build(manifest, **TINY)
    optimizer, batch = torch.optim.Adam(recipe.model.parameters(), 5e-3), batch_of(recipe)
    for _ in range(200):
        optimizer.zero_grad()
        recipe.loss(recipe.model, batch).backward()
        optimizer.step()
    recipe.model.eval()
    return recipe


def hear(recipe, source, out):
    recipe.predict(recipe.model.state_dict(), json.loads(json.dumps(recipe.metadata)), source, out)
    return rows_of(out)


def rows_of(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def test_it_learns_to_transcribe_a_folder_a_file_and_a_manifest_in_order(trained, manifest, tmp_path):
    out = tmp_path / "heard.jsonl"
    assert [row["pred_text"] for row in hear(trained, manifest.parent, out)] == TEXTS
    clip = manifest.parent / "2.wav"
    assert hear(trained, clip, out) == [{"audio_filepath": str(clip), "pred_text": TEXTS[2]}]
    rows = [{"audio_filepath": str(manifest.parent / f"{index}.wav"), "text": "", "id": index} for index in (3, 0, 3)]
    expected = [row | {"pred_text": TEXTS[row["id"]]} for row in rows]
    assert hear(trained, write_manifest(tmp_path / "in.json", rows), out) == expected
    assert trained.preview(trained.model)["transcripts"].rows == [[text, text] for text in TEXTS]


def test_an_unreadable_input_keeps_its_row_and_fails_the_command(trained, manifest, tmp_path):
    soundfile.write(tmp_path / "silent.wav", np.zeros(800), 8000)
    names = ["silent.wav", "missing.wav", str(manifest.parent / "0.wav")]
    source = write_manifest(tmp_path / "in.json", [{"audio_filepath": name} for name in names])
    with pytest.raises(InputError, match="1 of 3 inputs .*missing.wav: the file is missing"):
        hear(trained, source, tmp_path / "out.jsonl")
    rows = rows_of(tmp_path / "out.jsonl")
    assert [(row["pred_text"], "error" in row) for row in rows] == [("", False), ("", True), (TEXTS[0], False)]
    with pytest.raises(InputError, match="overwrite"):
        hear(trained, source, source)


def test_error_rates_count_edits_over_the_whole_reference(trained):
    batch = batch_of(trained) | {"text": ["aБ", "真a?", "Б", "a真Б xy"]}
    metrics = trained.evaluate(trained.model, batch)
    assert (metrics["wer"], metrics["cer"]) == ((3, 5), (6, 12))


def test_the_loss_is_per_character_and_the_soft_error_is_bounded(trained):
    # Three steps of four equally likely tokens. Six of the 64 paths spell "a", and five spell "ab".
    batch = {"tokens": torch.tensor([[1, 0], [1, 2]]), "token_lengths": torch.tensor([1, 2]), "text": ["a", "ab"]}
    uniform = torch.full((2, 3, 4), math.log(1 / 4)), torch.tensor([3, 3])
    metrics = trained.evaluate(lambda *inputs: uniform, batch | {"mel": None, "mel_lengths": None})
    assert metrics["loss"] == pytest.approx((math.log(64 / 6) + math.log(64 / 5) / 2) / 2)
    assert metrics["soft_error"] == pytest.approx(1 - (6 / 64 + math.sqrt(5 / 64)) / 2)


@pytest.mark.parametrize("mixer", ["summary", "attention"])
@pytest.mark.parametrize("subsampling", [2, 4])
def test_an_output_depends_on_neither_padding_nor_batch_mates(mixer, subsampling):
    torch.manual_seed(0)
    model = Recogniser(5, Options(**TINY | {"layers": 2}, mixer=mixer, subsampling=subsampling)).eval()
    mel, lengths = torch.randn(5, 20, 22), torch.tensor([1, 9, 10, 11, 20])
    mel[torch.arange(20) >= lengths[:, None]] = math.nan
    together, steps = model(mel, lengths)
    assert steps.tolist() == [math.ceil(length / subsampling) for length in lengths.tolist()]
    for row, length in enumerate(lengths):
        torch.testing.assert_close(together[row, : steps[row]], model(mel[None, row, :length], length[None])[0][0])


def test_summary_mixing_follows_its_equation():
    mixer, x = SummaryMixing(4), torch.randn(3, 4)
    summary = mixer.summary_norm((mixer.summary(x[0]) + mixer.summary(x[1])) / 2)
    expected = torch.stack([mixer.combine(torch.cat([mixer.local(frame), summary])) for frame in x])
    torch.testing.assert_close(mixer(x[None], torch.tensor([[True, True, False]]))[0], expected)


@pytest.mark.parametrize("mixer", ["summary", "attention"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_gradients_are_finite_for_flat_one_frame_and_empty_utterances(mixer, dtype):
    model, mel = Recogniser(5, Options(**TINY, mixer=mixer)), torch.randn(4, 12, 22)
    mel[0] = math.log(1e-5)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        log_probs, steps = model(mel, torch.tensor([12, 1, 12, 0]))
        loss = ctc_loss(log_probs, steps, torch.ones(4, 2, dtype=torch.long), torch.tensor([1, 1, 2, 0])).mean()
    loss.backward()
    assert log_probs.dtype == torch.float32 and log_probs.isfinite().all() and loss.isfinite()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_a_target_is_left_out_exactly_when_ctc_cannot_spell_it(tmp_path):
    # 0.2 s gives 11 frames, and so 3 steps.
    recipe = build(write_corpus(tmp_path, ["aba", "aa", "aab", "abab", " "], "aaaaa"), **TINY, time_stretch=0.9)
    assert [name[-5:] for name, _ in recipe.left_out] == ["2.wav", "3.wav", "4.wav"]
    assert "needs 4 steps, and it gives 3" in recipe.left_out[0][1] and "no transcript" in recipe.left_out[2][1]
    torch.manual_seed(0)
    assert recipe.loss(recipe.model, recipe.collate(list(recipe.train_data) * 20)).isfinite()


def test_validation_may_be_in_a_script_that_training_never_showed(manifest, tmp_path):
    recipe = build(manifest, write_corpus(tmp_path, ["xy"], ["aa"]), **TINY)
    metrics = recipe.evaluate(recipe.model.eval(), recipe.collate(list(recipe.val_data)))
    assert metrics["loss"].isfinite() and metrics["cer"][0] >= metrics["cer"][1] == 2


def test_fold_text_drops_case_and_punctuation(tmp_path):
    manifest = write_corpus(tmp_path, ["Ab, b!"], ["aaaa"])
    assert build(manifest, **TINY).metadata["characters"] == " !,Ab"
    assert build(manifest, **TINY, fold_text=True).metadata["characters"] == " ab"


def test_greedy_decoding_merges_repeats_but_not_across_a_blank():
    log_probs = torch.nn.functional.one_hot(torch.tensor([[1, 1, 0, 1, 2, 2, 0, 1]])).float().log()
    assert greedy_decode(log_probs, torch.tensor([7]), Vocabulary(["ab"])) == ["aab"]


def test_augmentation_stays_within_each_utterance():
    torch.manual_seed(0)
    lengths = torch.tensor([20, 100] * 50)
    options = Options(frequency_masks=0, time_masks=1, time_mask_share=0.2)
    masked = spec_augment(torch.ones(100, 100, 1), lengths, options)[..., 0] == 0
    assert (masked[0::2].sum(1).max(), masked[0::2, 20:].sum()) == (4, 0) and 15 < masked[1::2].sum(1).max() <= 20
    ramps = torch.arange(100.0).expand(100, 100)[..., None]
    stretched, new_lengths = stretch(ramps, lengths, torch.ones_like(lengths), Options(time_stretch=0.2))
    assert 80 <= new_lengths[1::2].min() < 90 < 110 < new_lengths[1::2].max() <= 120
    for ramp, old, new in zip(stretched, lengths, new_lengths):
        torch.testing.assert_close(ramp[:new, 0], torch.linspace(0, old - 1, new))


def test_trimming_and_a_change_of_voice_stay_within_their_limits():
    torch.manual_seed(0)
    ramps, lengths = torch.arange(101.0).expand(50, 101), torch.full((50,), 101)
    trimmed, kept = stretch(ramps[..., None], lengths, lengths * 0, Options(time_stretch=0, edge_trim=0.1))
    assert 8 < trimmed[:, 0].max() <= 10 and 90 <= trimmed[torch.arange(50), kept - 1].min() < 92
    warped = change_voice(ramps[:, None], Options(frequency_warp=0.1, equaliser=0))[:, 0, 50]
    assert 45 <= warped.min() < 47 and 53 < warped.max() <= 55
    coloured = change_voice(torch.zeros(50, 2, 40), Options())
    assert torch.equal(coloured[:, 0], coloured[:, 1]) and 0.1 < coloured.std() < 0.4


def test_the_presets_hold_valid_options_and_the_small_one_lists_the_defaults():
    def options(name):
        recipe = OmegaConf.load(str(files("resilient.configs") / f"exp/{name}.yaml")).recipe
        return {key: value for key, value in recipe.items() if key != "_target_" and not key.endswith("data")}

    assert options("asr") == asdict(Options())
    assert Options.parse(options("asr_digits")).mel().sample_rate == 8000
    assert Options.parse(options("asr_librispeech")).mel().filters.shape == (80, 257)


def test_on_mps_the_ctc_loss_is_computed_on_the_cpu(monkeypatch):
    class OnMps(torch.Tensor):
        device = torch.device("mps")

        def to(self, device, non_blocking=False):
            return self if torch.device(device).type == "mps" else self.as_subclass(torch.Tensor)

    def kernel(*tensors, **options):
        assert not any(isinstance(tensor, OnMps) for tensor in tensors)
        return real(*tensors, **options).as_subclass(OnMps)

    logits = torch.randn(2, 9, 5, requires_grad=True)
    inputs = [logits.log_softmax(2), torch.tensor([9, 7]), torch.tensor([[1, 2], [3, 0]]), torch.tensor([2, 1])]
    expected, real = ctc_loss(*inputs), torch.nn.functional.ctc_loss
    monkeypatch.setattr(torch.nn.functional, "ctc_loss", kernel)
    losses = ctc_loss(*(tensor.as_subclass(OnMps) for tensor in inputs))
    assert losses.tolist() == expected.tolist() and losses.requires_grad


def tones(text, rate=8000):
    return 0.3 * np.sin(np.cumsum(2 * np.pi * np.repeat([HERTZ[sound] for sound in text], rate // 5) / rate))


@pytest.fixture(scope="module")
def loaded(trained):
    return trained.load(trained.model.state_dict(), json.loads(json.dumps(trained.metadata)))


def test_a_loaded_model_takes_paths_arrays_tensors_and_lists(loaded, manifest):
    samples = tones("aБ", 16000)
    stereo, whole_numbers = np.stack([samples, samples]), (samples * 32767).astype(np.int16)
    forms = [samples, torch.tensor(samples), stereo, stereo.T, whole_numbers, samples.tolist(), (tones("aБ"), 8000)]
    assert [heard.text for heard in loaded.transcribe([*forms, manifest.parent / "0.wav"], 16000)] == ["aБ"] * 8
    assert loaded.transcribe(np.zeros(80000), 8000) == loaded.transcribe(np.zeros(0), 8000) == Transcript()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([tones("a")], "sample_rate"),
        ([np.zeros((20, 8000)), 8000], "as a list"),
        ([np.full(80000, np.nan), 8000], "NaN"),
        (["nowhere.wav"], "nowhere.wav: the file is missing"),
        ([None], "must be a path"),
    ],
)
def test_a_loaded_model_says_what_is_wrong_with_its_input(loaded, arguments, message):
    with pytest.raises(InputError, match=message):
        loaded.transcribe(*arguments)


def test_a_long_recording_is_heard_in_short_pieces_with_word_times(trained, loaded, tmp_path):
    texts = ["aБ", "真a", "a真Б"] * 6
    samples = np.concatenate([np.pad(tones(text), (8000, 8000 - 1600 * len(text))) for text in texts])
    heard, frames = loaded.transcribe(samples, 8000), []
    assert [word.text for word in heard.words] == heard.text.split() == texts
    assert all(2 * index + 1 <= w.start < w.end <= 2 * index + 1.6 for index, w in enumerate(heard.words))
    soundfile.write(tmp_path / "long.flac", samples, 8000)
    with loaded.model.register_forward_pre_hook(lambda _, inputs: frames.append(inputs[0].shape[1])):
        assert loaded.transcribe(tmp_path / "long.flac").text == heard.text
    assert max(frames) <= 31
    source = write_manifest(tmp_path / "in.jsonl", [{"audio_filepath": "long.flac", "offset": 30}])
    trained.predict(trained.model.state_dict(), trained.metadata, source, tmp_path / "out.jsonl", word_times=True)
    assert rows_of(tmp_path / "out.jsonl")[0]["pred_words"] == [asdict(word) for word in heard.words[-3:]]


class PitchDetector(Recogniser):
    """Spells the tone at each step, so that every mistake comes from cutting and joining."""

    def forward(self, mel, lengths):
        bands = torch.stack([self.options.mel()(tones(sound).astype(np.float32))[5].argmax() for sound in "aБ真"])
        nearest = (mel[0, :: self.options.subsampling].argmax(1)[:, None] - bands).abs().argmin(1)
        return torch.nn.functional.one_hot(nearest + 1)[None].float(), None


@given(st.lists(st.sampled_from(["a", "Б", "aБ", "Бa"]), min_size=1, max_size=25), st.floats(2, 4), st.booleans())
@settings(max_examples=15)
def test_chunks_without_pauses_are_joined_with_nothing_lost_or_doubled(words, chunk_seconds, spaced):
    characters, sounds = "aБ " if spaced else "aБ真", "真".join(words)
    speller = MelSpeller(PitchDetector(4, Options(**TINY, subsampling=2)), Vocabulary(characters))
    transcriber = Transcriber(speller, spaced)
    heard = transcriber.transcribe(tones(sounds), 8000, chunk_seconds=chunk_seconds)
    assert heard.text == sounds.replace("真", characters[2])
    assert heard.words[-1].end == pytest.approx(len(sounds) / 5, abs=0.05)


def test_a_rate_before_its_samples_is_refused(loaded):
    with pytest.raises(InputError, match="samples first"):
        loaded.transcribe((8000, torch.zeros(800).numpy()))
