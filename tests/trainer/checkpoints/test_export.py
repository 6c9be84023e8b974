"""final/ as transformers and PEFT load it, and frozen weights that are written once."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import resilient
from resilient import Recipe
from resilient.common.pytree import pack
from resilient.trainer.checkpoints import files, frozen
from resilient.trainer.checkpoints.export import write_final
from resilient.trainer.checkpoints.weights import read_weights
from tests.support.commands import Run
from tests.support.recipes.library_recipes import Wrapper, base_model, with_lora


def checkpoint_of(model, shift):
    """Its EMA lies `shift` above the trained weights."""
    parameters = dict(model.named_parameters())
    names = {id(parameter): name for name, parameter in parameters.items()}
    keys = {key: names[id(tensor)] for key, tensor in model.state_dict(keep_vars=True).items()}
    ema = {name: p.detach().float() + shift for name, p in parameters.items() if p.requires_grad}
    state = pack({"model": {"tensors": parameters}, "ema": ema})
    return files.Checkpoint(1, state, keys, {}, {}, frozen=frozenset(parameters.keys() - ema.keys()))


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


@pytest.mark.parametrize("wrap", [lambda model: model, Wrapper], ids=["bare", "wrapped"])
@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_the_library_loads_the_best_weights(tmp_path, wrap, lora):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    model = wrap(with_lora(base_model()) if lora else base_model())
    last, best, final = checkpoint_of(model, 1), checkpoint_of(model, 2), tmp_path / "final"
    write_final(tmp_path, Recipe(model, [], None), last, best, warn=pytest.fail)
    if lora:
        loaded = peft.PeftModel.from_pretrained(base_model(), final)
        assert all("lora" in key for path in final.glob("*.safetensors") for key in load_file(path))
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(final)
        assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert same(wrap(loaded).state_dict(), best.weights(ema=True))
    assert same(read_weights(tmp_path), best.weights(ema=True))
    assert same(read_weights(tmp_path, "model"), model.state_dict())


def test_a_library_that_fails_to_save_costs_no_weights(tmp_path):
    pytest.importorskip("transformers")
    model, warnings = base_model(), []
    model.save_pretrained = lambda *_, **__: 1 / 0
    write_final(tmp_path, Recipe(model, [], None), checkpoint_of(model, 1), None, lambda _, t: warnings.append(t))
    assert "ZeroDivisionError" in warnings[0]
    assert same(load_file(tmp_path / "final/model.safetensors"), model.state_dict())


def test_frozen_weights_are_written_once_and_come_back(tmp_path):
    options = [
        "++recipe._target_=tests.support.recipes.library_recipes.classifier",
        "++recipe.frozen=true",
        "runner.max_train_steps=40",
    ]
    run = Run(tmp_path / "run", *options)
    run.train()
    whole, (shared,) = run.final(), (run.folder / "frozen").iterdir()
    assert set(load_file(shared)) == {"0.weight", "0.bias"}
    assert not any("0.weight" in load_file(path) for path in run.folder.glob("checkpoint-*/*.safetensors"))
    assert torch.equal(resilient.load(run.folder / "checkpoint-20")["0.weight"], whole["model/0.weight"])

    alone = shutil.copytree(run.folder / "checkpoint-20", tmp_path / "copies/checkpoint-20")
    with pytest.raises(files.Damaged, match="frozen weights"):
        files.read(alone)
    again = Run(tmp_path / "again", *options, f"resume_from_checkpoint={alone}")
    assert "Resuming at step 20" in again.train()  # the recipe builds the same frozen weights
    assert same(again.final(), whole)

    unused = frozen.write({"other": torch.ones(1)}, run.folder)
    frozen.prune(run.folder)
    assert frozen.find(shared.stem, [run.folder]) and not frozen.find(unused, [run.folder])
    shared.write_bytes(shared.read_bytes()[:-1] + b"?")
    with pytest.raises(files.Damaged, match="checksum"):
        files.read(run.folder / "checkpoint-40")
