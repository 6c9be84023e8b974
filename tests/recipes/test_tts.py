import json
import math
from dataclasses import asdict
from importlib.resources import files

import numpy as np
import pytest
import soundfile
import torch
from omegaconf import OmegaConf

from resilient import InputError
from resilient.recipes.tts import build
from resilient.recipes.tts.loss import tts_loss
from resilient.recipes.tts.model import Prediction, TransformerTTS
from resilient.recipes.tts.options import Options

TINY = {"sample_rate": 8000, "n_fft": 256, "hop_length": 128, "n_mels": 32, "width": 32, "feed_forward_width": 32}
TINY |= {"encoder_layers": 1, "decoder_layers": 1, "postnet_width": 16, "dropout": 0, "val_share": 0}
TONES = {"Low": (400, 0.3), "high $é$": (2000, 0.6)}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tones")
    for hertz, seconds in TONES.values():
        soundfile.write(
            folder / f"{hertz}.wav", 0.3 * np.sin(2 * np.pi * hertz * np.arange(0, seconds, 1 / 8000)), 8000
        )
    (folder / "metadata.csv").write_text("".join(f"{hertz}|{text}\n" for text, (hertz, _) in TONES.items()), "utf-8")
    return folder


@pytest.fixture
def recipe(corpus):
    torch.manual_seed(0)
    return build(corpus, **TINY)


@pytest.fixture(scope="module")
def trained(corpus):
    torch.manual_seed(0)
    recipe = build(corpus, **TINY)
    optimizer = torch.optim.Adam(recipe.model.parameters(), 5e-3)
    for _ in range(200):
        optimizer.zero_grad()
        recipe.loss(recipe.model, batch_of(recipe))["loss"].backward()
        optimizer.step()
    recipe.model.eval()
    return recipe


def batch_of(recipe, indices=(0, 1)):
    return recipe.collate([recipe.train_data[index] for index in indices])


def speak(recipe, folder, text, **options):
    (folder / "words.txt").write_text(text, "utf-8-sig")
    metadata = json.loads(json.dumps(recipe.metadata))
    recipe.predict(recipe.model.state_dict(), metadata, folder / "words.txt", folder / "out", **options)
    return [soundfile.read(path)[0] for path in sorted((folder / "out").iterdir())]


def test_it_learns_to_speak_each_line_in_order_and_to_stop(trained, tmp_path, caplog):
    texts = ["Low", "high $é$", *["Low"] * 8, "high $é$"]
    waves = speak(trained, tmp_path, "\r\n\r\n".join(texts).upper(), griffin_lim_iterations=4)
    for text, samples in zip(texts, waves, strict=True):
        hertz, seconds = TONES[text]
        assert np.abs(np.fft.rfft(samples)).argmax() * 8000 / len(samples) == pytest.approx(hertz, rel=0.1)
        assert len(samples) / 8000 == pytest.approx(seconds, abs=0.13)
    assert not caplog.text


def test_unknown_characters_and_running_on_are_reported_by_line(recipe, tmp_path, caplog):
    with pytest.raises(InputError, match="words.txt:2 has no character"):
        speak(recipe, tmp_path, "low\n7 8")
    with pytest.raises(InputError, match="words.txt:1 has 3,000 characters"):
        speak(recipe, tmp_path, "low" * 1000)
    assert not (tmp_path / "out").exists()
    torch.nn.init.constant_(recipe.model.stop_head.bias, -100)
    (samples,) = speak(recipe, tmp_path, "löw!", max_seconds=0.5)
    assert len(samples) / 8000 == pytest.approx(0.5, abs=0.07)
    assert "words.txt:1: skipped '!'" in caplog.text and "did not stop" in caplog.text


def test_the_loss_of_a_batch_is_the_mean_of_its_samples_whatever_the_padding_holds(recipe):
    model, batch = recipe.model.eval(), batch_of(recipe)
    batch["mel"][0, batch["mel_lengths"][0] :] = 1e4
    batch["tokens"][0, batch["token_lengths"][0] :] = 2
    alone = [recipe.loss(model, batch_of(recipe, [index])) for index in (0, 1)]
    for name, value in recipe.loss(model, batch).items():
        torch.testing.assert_close(value, (alone[0][name] + alone[1][name]) / 2)


def test_free_running_agrees_with_teacher_forcing_on_its_own_frames():
    """Generation cannot see later frames, so this also shows that the training mask is causal."""
    torch.manual_seed(0)
    model = TransformerTTS(5, Options(**TINY | {"decoder_layers": 2, "prenet_dropout": 0})).eval()
    for weight in (*model.postnet.out.parameters(), model.stop_head.weight):
        torch.nn.init.zeros_(weight)
    tokens = torch.tensor([1, 4, 2])
    speech = model.generate(tokens, max_frames=24)
    forced = model(tokens[None], torch.tensor([3]), speech.mel[None], torch.tensor([24]))
    torch.testing.assert_close(forced.mel[0], speech.mel)
    torch.testing.assert_close(forced.alignment[0].mean(0), speech.alignment)


def test_each_term_of_the_loss_matches_a_calculation_by_hand():
    mel, backwards = torch.zeros(1, 3, 1), torch.tensor([[[[0.0, 1.0], [1.0, 0.0]]]])
    batch = {"mel": mel, "mel_lengths": torch.tensor([3]), "tokens": None, "token_lengths": torch.tensor([1])}
    prediction = Prediction(mel + 3, mel - 2, torch.tensor([[0.0, math.log(3)]]), backwards)
    terms = tts_loss(Options(reduction=2), lambda *inputs: prediction, batch)
    stop, attention = (math.log(2) - 5 * math.log(3 / 4)) / 2, 1 - math.exp(-(0.5**2) / (2 * 0.2**2))
    expected = {"loss": 5 + stop + 2 * attention, "mel": 2, "stop": stop, "attention": attention}
    assert {name: value.item() for name, value in terms.items()} == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_every_weight_gets_a_finite_gradient_even_from_an_empty_sample(recipe, dtype):
    batch = batch_of(recipe, (0, 0, 1))
    batch["token_lengths"][:2], batch["mel_lengths"][:2] = 0, torch.tensor([0, 1])
    buffers = {name: buffer.clone() for name, buffer in recipe.model.named_buffers()}
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = recipe.loss(recipe.model, batch)["loss"]
    loss.backward()
    assert loss.dtype == torch.float32 and loss.isfinite()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in recipe.model.parameters())
    torch.testing.assert_close(dict(recipe.model.named_buffers()), buffers)


def test_the_preview_has_a_picture_and_audio_and_leaves_the_rng_alone(trained):
    state = torch.get_rng_state()
    media = trained.preview(trained.model)
    assert media["spectrogram"].png.startswith(b"\x89PNG") and media["speech"].caption == "low"
    assert 0.05 < np.abs(media["speech"].samples).max() <= 1
    assert torch.equal(state, torch.get_rng_state())


def test_the_presets_hold_valid_options_and_the_small_one_lists_the_defaults():
    def options(name):
        recipe = OmegaConf.load(str(files("resilient.configs") / f"exp/{name}.yaml")).recipe
        return {key: value for key, value in recipe.items() if key != "_target_" and not key.endswith("data")}

    assert options("tts") == asdict(Options())
    assert Options.parse(options("tts_digits")).mel().sample_rate == 8000
    assert Options.parse(options("tts_ljspeech")).mel().filters.shape == (80, 513)
