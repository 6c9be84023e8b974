"""Fine-tuning recognisers of transformers. The quick tests use tiny random models, and the slow ones real ones."""

import json
import os
import sys
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file

import resilient
from resilient import InputError
from resilient.recipes.asr.metadata import FILES, check
from resilient.recipes.asr.pretrained import build
from resilient.recipes.asr.pretrained.library import CTC_TYPES
from resilient.recipes.asr.pretrained.pretrained_options import Options
from resilient.trainer.checkpoints.fine_tuning import find_start
from resilient.trainer.settings import Settings
from tests.support.commands import Command

transformers = pytest.importorskip("transformers")
from tests.support.recipes.tiny_recognisers import TOKENS, save_ctc, save_whisper  # noqa: E402

RATE = 16000
PLAIN = {"val_share": 0, "trim_seconds": 0, "speed_change": 0, "equaliser_db": 0, "noise_share": 0}


def tone(number, seconds=0.4):
    """It starts loud, which gives CTC a moment at which to write."""
    times = np.arange(int(seconds * RATE)) / RATE
    return ((0.05 + 0.5 * np.exp(-40 * times)) * np.sin(2 * np.pi * 400 * 3**number * times)).astype(np.float32)


def corpus(folder, texts, seconds=0.4, growth=0.1):
    for number in range(len(texts)):
        soundfile.write(folder / f"{number}.wav", tone(number, seconds + growth * number), RATE, "FLOAT")
    rows = [json.dumps({"audio_filepath": f"{number}.wav", "text": text}) for number, text in enumerate(texts)]
    (folder / "clips.jsonl").write_text("\n".join(rows))
    return folder / "clips.jsonl"


def whole(recipe):
    return recipe.collate([recipe.train_data[index] for index in range(len(recipe.train_data))])


def heard_by_the_library(folder, samples):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(audio=samples, sampling_rate=RATE, return_tensors="pt")
    if isinstance(processor, transformers.WhisperProcessor):
        tokens = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder).generate(**inputs)
        return processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()
    return processor.batch_decode(transformers.AutoModelForCTC.from_pretrained(folder)(**inputs).logits.argmax(2))[0]


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    return str(save_ctc(tmp_path_factory.mktemp("models") / "ctc"))


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return str(save_whisper(tmp_path_factory.mktemp("models") / "whisper"))


def test_the_exp_lists_every_option_with_its_default():
    node = OmegaConf.to_container(OmegaConf.load(files("resilient.configs") / "exp/asr_pretrained.yaml").recipe)
    assert {key: value for key, value in node.items() if not key.endswith(("data", "_target_"))} == asdict(Options())


@pytest.mark.parametrize("kind", ["ctc", "whisper"])
def test_it_learns_and_the_library_hears_the_same(request, tmp_path, kind):
    texts, more = ["a", "é"], {"window_seconds": 1, "language": "fr"} if kind == "whisper" else {}
    recipe = build(corpus(tmp_path, texts, 0.1, growth=0), pretrained=request.getfixturevalue(kind), **PLAIN, **more)
    model, batch = recipe.model.eval().requires_grad_(), whole(recipe)
    optimizer = torch.optim.Adam(model.parameters(), 0.005, fused=True)
    for _ in range(300):
        optimizer.zero_grad()
        if (loss := recipe.loss(model, batch)) < 0.1:
            break
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        assert recipe.evaluate(model, batch)["wer"] == (0, 2)
        assert recipe.preview(model)["transcripts"].rows == [[text, text] for text in texts]
    recipe.export(model.state_dict(), tmp_path / "final")
    assert [heard_by_the_library(tmp_path / "final", tone(n, 0.1)) for n in (0, 1)] == texts

    metadata = json.loads(json.dumps(recipe.metadata))
    check(metadata, model.state_dict())
    recipe.predict(model.state_dict(), metadata, tmp_path / "clips.jsonl", tmp_path / "out.jsonl")
    assert [json.loads(row)["pred_text"] for row in (tmp_path / "out.jsonl").open()] == texts
    long = np.concatenate([np.pad(tone(n % 2, 0.1), (0, RATE)) for n in range(4)])
    words = recipe.load(model.state_dict(), metadata).transcribe(long, RATE).words
    assert [word.text for word in words] == 2 * texts
    assert all(start - 0.01 <= w.start <= w.end <= start + 0.11 for start, w in zip([0, 1.1, 2.2, 3.3], words))


def test_known_letters_keep_their_outputs_in_the_case_of_the_corpus(ctc, tmp_path):
    old = load_file(Path(ctc, "model.safetensors"))["lm_head.weight"]
    recipe = build(corpus(tmp_path, ["bean", "Zoé"]), pretrained=ctc, **PLAIN)
    assert recipe.metadata["writes"] == ["", "", "", "", " ", *"etaonb'Zé"]
    assert torch.equal(recipe.model.lm_head.weight[: len(TOKENS)], old)
    recipe.loss(recipe.model, whole(recipe)).backward()
    assert all(p.grad is not None for p in recipe.model.parameters() if p.requires_grad)
    assert recipe.model(whole(recipe)["inputs"]).logits.argmax(2).max() < len(TOKENS)

    again = build(corpus(tmp_path, ["beat!"]), previous=recipe.metadata, **PLAIN)
    again.model.load_state_dict(again.adapt(recipe.model.state_dict()))
    assert again.metadata["writes"] == [*recipe.metadata["writes"], "!"]
    assert torch.equal(again.model.lm_head.weight[:-1], recipe.model.lm_head.weight)


def test_a_new_alphabet_gets_a_new_head(ctc, tmp_path):
    for model, text in ((ctc, "да нет"), (str(save_ctc(tmp_path / "bare", head=False)), "bean")):
        recipe = build(corpus(tmp_path, [text]), pretrained=model, **PLAIN)
        assert recipe.metadata["writes"] == ["", "", " ", *sorted(set(text) - {" "})]
        assert recipe.model.lm_head.out_features == len(recipe.metadata["writes"]) and "new head" in recipe.overview[2]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", CTC_TYPES)
def test_every_kind_of_ctc_model_trains_and_opens_again(tmp_path, model_type):
    model = str(save_ctc(tmp_path / "model", model_type))
    recipe = build(corpus(tmp_path, ["a", "bean"]), pretrained=model, val_share=0, frozen_share=0.5)
    recipe.loss(recipe.model, whole(recipe)).backward()
    moved = {name for name, p in recipe.model.named_parameters() if p.grad is not None and p.grad.isfinite().all()}
    assert any(".1." in name for name in moved) and not any("feature_" in name for name in moved)
    recipe.export(recipe.model.state_dict(), tmp_path / "final")
    heard = heard_by_the_library(tmp_path / "final", tone(0, 0.405))
    for special in TOKENS[1:4]:
        heard = heard.replace(special, "")
    assert recipe.load(recipe.model.state_dict(), recipe.metadata).transcribe(tone(0, 0.405), RATE).text.split() == (
        heard.split()
    )


def test_clips_that_the_model_cannot_learn_are_left_out(ctc, whisper, tmp_path):
    data = corpus(tmp_path, ["a", "bean " * 20, "a"], seconds=0.85)
    assert "CTC needs" in build(data, pretrained=ctc, **PLAIN).left_out[0][1]
    recipe = build(data, pretrained=whisper, window_seconds=1, **PLAIN)
    assert ["tokens" in recipe.left_out[0][1], "window is 1 s" in recipe.left_out[1][1]] == [True, True]


def test_augmentation_follows_the_seed_and_spares_validation(ctc, tmp_path):
    recipe = build(data := corpus(tmp_path, ["a"]), data, pretrained=ctc)

    def drawn(dataset, seed):
        torch.manual_seed(seed)
        return dataset[0]["inputs"].tolist()

    assert drawn(recipe.train_data, 0) == drawn(recipe.train_data, 0) != drawn(recipe.train_data, 1)
    assert drawn(recipe.val_data, 0) == drawn(recipe.val_data, 1)


def test_what_cannot_be_used_gets_one_line(ctc, whisper, tmp_path, monkeypatch):
    data, cut = corpus(tmp_path, ["a"]), save_ctc(tmp_path / "cut")
    (cut / "model.safetensors").write_bytes(b"short")
    transformers.GPT2Config().save_pretrained(tmp_path / "gpt2")
    cases = {
        "add recipe.pretrained=NAME": {},
        "no config.json": {"pretrained": str(tmp_path / "absent")},
        "model_type is gpt2": {"pretrained": str(tmp_path / "gpt2")},
        "cut cannot be used": {"pretrained": str(cut)},
        "only for Whisper": {"pretrained": ctc, "language": "en"},
        "none of this model's: en, fr": {"pretrained": whisper, "language": "xx"},
        "more than this model's 3": {"pretrained": whisper, "window_seconds": 4},
        "another recipe": {"previous": {"characters": "a"}},
    }
    for message, options in cases.items():
        with pytest.raises(InputError, match=message) as caught:
            build(data, **options)
        assert "\n" not in str(caught.value)
    with pytest.raises(InputError, match=r"recipe.pretrained=openai/whisper-tiny with \+exp=asr_pretrained"):
        find_start(Settings(init_from="openai/whisper-tiny"), tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="pip install transformers"):
        build(data, pretrained=ctc)


def test_no_code_of_a_model_is_run(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data, folder = corpus(tmp_path, ["a"]), save_ctc(tmp_path / "model")
    (folder / "own.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModelForCTC": "own.Model"}}))
    assert isinstance(build(data, pretrained=str(folder)).model, transformers.Wav2Vec2ForCTC)
    (folder / "model.safetensors").unlink()
    torch.save({"lm_head.bias": Planted()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="cannot be used"):
        build(data, pretrained=str(folder))
    assert not (tmp_path / "ran").exists()


def test_a_damaged_record_is_refused(ctc, tmp_path):
    recipe = build(corpus(tmp_path, ["a"]), pretrained=ctc)
    weights, config = recipe.model.state_dict(), json.loads(recipe.metadata[FILES]["config.json"])
    with pytest.raises(InputError, match="the name of a file"):
        check({FILES: {"../config.json": "{}"}}, weights)
    for change, message in (({"num_hidden_layers": 10**6}, "more layers"), ({"intermediate_size": 10**9}, "shape")):
        with pytest.raises(InputError, match=message):
            recipe.load(weights, {FILES: recipe.metadata[FILES] | {"config.json": json.dumps(config | change)}})


def train(folder, *overrides):
    arguments = ("+exp=asr_pretrained", f"run_dir={folder}", "wandb.mode=disabled", *overrides)
    Command("resilient.train", *arguments, cwd=folder.parent).wait(0)
    return json.loads((folder / "summary.json").read_text())


SHARDED = ("runner.num_processes=2", "runner.strategy=fsdp")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "more"), [("ctc", ()), ("ctc", SHARDED), ("whisper", SHARDED)])
def test_the_command_reports_the_start_and_exports_the_best(request, tmp_path, kind, more):
    data, run = corpus(tmp_path, ["a", "bean", "to be"]), tmp_path / "run"
    options = (f"recipe.pretrained={request.getfixturevalue(kind)}", f"recipe.data={data}", f"recipe.val_data={data}")
    summary = train(run, "runner=debug", "runner.device=cpu", "runner.eval_batch_size=1", *options, *more)
    assert summary["metrics"]["val/loss"] < summary["metrics"]["start/val/loss"] and summary["best_step"] == 6
    assert kind == "whisper" or (run / "final/model.safetensors").samefile(run / "final/best.safetensors")
    auto = transformers.AutoModelForCTC if kind == "ctc" else transformers.AutoModelForSpeechSeq2Seq
    theirs, ours = auto.from_pretrained(run / "final").state_dict(), resilient.load(run).model.state_dict()
    assert theirs.keys() == ours.keys() and all(torch.equal(theirs[key], ours[key]) for key in ours)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["facebook/wav2vec2-base-960h", "openai/whisper-tiny"])
def test_a_real_model_hears_the_same_here_and_in_the_library(tmp_path, name):
    if not (digits := Path(os.environ.get("RESILIENT_TEST_DATA", "absent"), "fsdd/recordings")).is_dir():
        pytest.skip("needs the spoken digits")
    paths = [digits / f"{digit}_lucas_{take}.wav" for digit in (7, 9) for take in (0, 1)]
    rows = [{"audio_filepath": str(path), "text": {"7": "seven", "9": "nine"}[path.name[0]]} for path in paths]
    (data := tmp_path / "clips.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = (f"recipe.pretrained={name}", f"recipe.data={data}", f"recipe.val_data={data}", "recipe.fold_text=true")
    short = ("runner.max_train_steps=3", "runner.train_batch_size=2", "runner.lr_warmup_steps=0")
    metrics = train(run := tmp_path / "run", *options, *short)["metrics"]
    assert metrics["val/loss"] < metrics["start/val/loss"] < 4
    samples = soxr.resample(*soundfile.read(paths[0], dtype="float32"), RATE)
    assert resilient.load(run).transcribe(samples, RATE).text == heard_by_the_library(run / "final", samples) != ""
