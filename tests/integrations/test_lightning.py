"""`protect` in a Lightning Trainer. The reference is always a stock run."""

import math
import pickle
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("lightning")

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from resilient import InputError, TrainingStopped, protect
from resilient.common.run_folder import read_summary
from tests.support.hosts.cases import distance, on, on_all_ranks, rank, same_weights, world_size
from tests.support.hosts.lightning_rig import Module, Wrecker, build, fit, loader, samples

pytestmark = pytest.mark.host
QUICK = {"recovery": {"snapshot_steps": 3, "trust_steps": 2, "lr_cut": 1}}


def assert_as_stock(folder, make_module, data, more=dict, **arguments):
    stock = fit(folder / "stock", make_module(), data, **more(), **arguments)
    ours = fit(folder / "ours", make_module(), data, {}, **more(), **arguments)
    assert not same_weights(stock.model, make_module())
    assert same_weights(stock.model, ours.model), distance(stock.model, ours.model)
    assert stock.logger.rows == ours.logger.rows and not ours.logger.interventions
    assert stock.witness.course() == ours.witness.course() and stock.witness.losses == ours.witness.losses
    assert stock.model.kept == ours.model.kept
    return stock, ours


def assert_same_course(ours, stock):
    assert distance(stock.model, ours.model) < 1e-6
    assert ours.logger.rows == [pytest.approx(row, rel=1e-4) for row in stock.logger.rows]
    assert ours.model.samples == stock.model.samples and ours.model.kept == pytest.approx(stock.model.kept, rel=1e-4)
    assert all(math.isfinite(loss) for loss, _ in ours.witness.losses)
    assert len(ours.witness.losses) == len(stock.witness.losses)


def without_nan(rows):
    return torch.utils.data.default_collate([row for row in rows if row[0].isfinite().all()])


def is_sound(path):
    return all(tensor.abs().max() < 10 for tensor in torch.load(path, weights_only=True)["state_dict"].values())


class Hooked(Module):
    """Overrides every hook of the update."""

    def backward(self, loss):
        loss.backward(retain_graph=True)
        self.head.bias.grad.zero_()

    def on_after_backward(self):
        self.layer.weight.grad[0] = 0

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.head.weight.grad.norm())

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, 0.05, "value")

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        if self.global_step < 3:
            optimizer.param_groups[0]["lr"] = 0.01 * (self.global_step + 1)
        optimizer.step(closure=optimizer_closure)


# Healthy runs


@on(2, also=1)
def test_healthy_with_accumulation_clipping_and_schedules(folder):
    def saving():
        return {"callbacks": [ModelCheckpoint(monitor="val", save_last=True)]}

    stock, ours = assert_as_stock(
        folder, lambda: Module(sync=True), loader(7, shuffle=True), saving, accumulate_grad_batches=3, max_epochs=3,
        gradient_clip_val=0.5, val_check_interval=2, num_sanity_val_steps=1,
    )  # fmt: skip
    assert stock.witness.calls == ours.witness.calls
    assert stock.trainer.checkpoint_callback.best_model_score == ours.trainer.checkpoint_callback.best_model_score
    assert rank() or "Finished at step 9" in (ours.folder / "report.html").read_text()


@on(2, also=1)
def test_healthy_with_overridden_hooks(folder):
    assert_as_stock(folder, Hooked, loader(4), accumulate_grad_batches=2)


def test_healthy_with_batches_that_the_module_skips(folder):
    class Choosy(Module):
        def training_step(self, batch, batch_idx):
            return None if batch_idx % 3 == 0 else super().training_step(batch, batch_idx)

    for accumulation in (1, 2):
        assert_as_stock(folder, Choosy, loader(4), accumulate_grad_batches=accumulation)


def test_healthy_in_other_precisions(folder):
    def half():
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=4)
        return {"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)]}

    runs = assert_as_stock(folder, Module, loader(6), half, accumulate_grad_batches=2, gradient_clip_val=0.5)
    stock, ours = (run.trainer._checkpoint_connector.dump_checkpoint(False)["MixedPrecision"] for run in runs)
    assert stock == ours and ours["scale"] == 512
    for precision in ("bf16-mixed", "bf16-true", "64-true"):
        assert_as_stock(folder, Module, loader(3), precision=precision)


def test_healthy_with_weight_averaging(folder):
    class Plain(Module):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    def averaging():
        return {"callbacks": [pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None)]}

    assert_as_stock(folder, Plain, loader(2), averaging, max_epochs=4)


def test_the_older_package_a_second_fit_and_a_pickled_trainer(folder):
    import pytorch_lightning

    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, batch_idx):
            return (self.layer(batch[0])[:, 0] - batch[1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = pytorch_lightning.Trainer(default_root_dir=folder, max_epochs=1, logger=False, accelerator="cpu", **quiet)
    trainer, module = pickle.loads(pickle.dumps(protect(protect(trainer)))), Old()  # as ddp_spawn does
    trainer.fit(module, loader(8, bad=[5]))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader(8, bad=[5]))
    assert trainer.global_step == 16 and module.layer.weight.isfinite().all()
    assert len((folder / "_resilient/events.jsonl").read_text().splitlines()) == 2


# Struck runs


@on(1, 2)
@pytest.mark.smoke
def test_a_bad_sample_leaves_no_trace(folder):
    if world_size() == 1:  # in company, the guard gives each remaining sample the same weight, as no stock run does
        clean = fit(folder, Module(0), loader(6, [9], collate_fn=without_nan), max_epochs=1)
        ours = fit(folder, Module(0), loader(6, [9]), {}, max_epochs=1)
        assert_same_course(ours, clean)
        assert ours.witness.course() == clean.witness.course()
    for sync in (False, True)[: world_size()]:
        ours = fit(folder, Module(0, sync), loader(6, [1]), {}, accumulate_grad_batches=3)
        assert rank() or ours.logger.interventions == {"drop_samples": 1}
        assert all(math.isfinite(value) for row in ours.logger.rows for value in row.values())
        assert all(math.isfinite(loss) for loss, _ in ours.witness.losses) and len(ours.witness.losses) == 12
        assert len(ours.model.kept) == 12 and sum(on_all_ranks(ours.model.samples)) == 48 * world_size() - 2


@on(1, also=2)
def test_a_passing_fault_costs_nothing(folder):
    class Flaky(Module):
        calls = 0

        def training_step(self, batch, batch_idx):
            self.calls += 1
            if self.calls == 3 and rank() == 0:
                raise RuntimeError("a passing fault")
            outputs = super().training_step(batch, batch_idx)
            if self.calls == 8 and rank() == world_size() - 1:
                outputs["loss"].register_hook(lambda gradient: gradient * math.nan)
            return outputs

    for sync in (False, True)[: world_size()]:
        stock = fit(folder, Module(sync=sync), loader(6), accumulate_grad_batches=2)
        ours = fit(folder, Flaky(sync=sync), loader(6), {}, accumulate_grad_batches=2)
        assert ours.logger.interventions == {"retry": 2} or rank()
        assert distance(ours.model, stock.model) < 0.1 and ours.model.samples == stock.model.samples
        stock, ours = fit(folder, Module(0, sync), loader(6)), fit(folder, Flaky(0, sync), loader(6), {})
        assert_same_course(ours, stock)


def test_a_bad_sample_with_overridden_hooks(folder):
    clean = fit(folder, Hooked(0), loader(4, [9], collate_fn=without_nan), max_epochs=1)
    assert_same_course(fit(folder, Hooked(0), loader(4, [9]), {}, max_epochs=1), clean)


def test_a_hook_that_spoils_the_gradient_costs_one_update(folder):
    class Spoiler(Module):
        def on_after_backward(self):
            if self.global_step == 2:
                self.head.weight.grad.fill_(math.nan)

    ours = fit(folder, Spoiler(), loader(4), {}, gradient_clip_val=1.0)
    assert ours.logger.interventions == {"skip": 1} and ours.trainer.global_step == 8
    assert ours.model.head.weight.isfinite().all()


@on(1, also=2)
def test_lack_of_memory_is_met_exactly(folder):
    class Hungry(Module):
        def training_step(self, batch, batch_idx):
            if len(batch[0]) > 2 and rank() == 0 and torch.is_grad_enabled():
                raise torch.OutOfMemoryError("out of memory")
            return super().training_step(batch, batch_idx)

    stock, ours = fit(folder, Module(0), loader(4)), fit(folder, Hungry(0), loader(4), {})
    assert distance(stock.model, ours.model) < 1e-6 and ours.model.samples == stock.model.samples
    assert ours.logger.rows == [pytest.approx(row, rel=1e-4) for row in stock.logger.rows]
    assert ours.witness.course() == stock.witness.course()
    assert [loss for loss, _ in ours.witness.losses] == pytest.approx([loss for loss, _ in stock.witness.losses])


@on(2)
def test_an_update_that_runs_out_of_memory_on_one_rank_counts_on_all(folder):
    class Hungry(Module):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step == 2 and rank() == 0:
                raise torch.OutOfMemoryError("out of memory")

    stock, ours = fit(folder, Module(), loader(4)), fit(folder, Hungry(), loader(4), {})
    assert on_all_ranks(ours.trainer.global_step) == [8, 8] and same_weights(stock.model, ours.model)
    assert ours.logger.interventions == {"resync": 1} or rank()


def test_an_overflow_in_fp16_is_redone_in_a_wider_precision(folder):
    class Large(Module):
        def forward(self, x):
            large = torch.nn.functional.linear(x, torch.eye(4) * (1e6 if self.global_step == 2 else 1))
            return super().forward(large / (1e6 if self.global_step == 2 else 1))

    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
    ours, stock = fit(folder, Large(0), loader(4), {}, plugins=[plugin]), fit(folder, Module(0), loader(4))
    assert ours.logger.interventions == {"retry": 1} and distance(ours.model, stock.model) < 5e-3


def test_a_skipped_update_counts_as_a_step(folder):
    ours = fit(folder, Module(), loader(12, [8, 9, 10, 11]), {}, max_epochs=1)
    assert ours.logger.interventions == {"skip": 1}
    assert ours.trainer.global_step == ours.trainer.lr_scheduler_configs[0].scheduler.last_epoch == 12
    assert all(math.isfinite(value) for row in ours.logger.rows for value in row.values())
    assert all(map(math.isfinite, ours.model.kept))


@on(1, also=2)
@pytest.mark.smoke
def test_a_rollback_takes_the_whole_trainer_back(folder):
    arguments = {"max_epochs": 3, "accumulate_grad_batches": 2, "enable_progress_bar": True}
    stock = fit(folder, Module(), loader(8), **arguments)
    # In the middle of an epoch, just after one has been saved, and with the last update.
    for name, wrecker in {"nan": Wrecker(7, 9, 12), "huge": Wrecker(12, factor=1e3)}.items():
        savers = [
            ModelCheckpoint(folder / name, monitor="val", save_top_k=2, save_last=True),
            ModelCheckpoint(folder / name / "steps", every_n_train_steps=1, save_top_k=-1),
        ]
        wreckings, callbacks = len(wrecker.steps), [wrecker, *savers, pl.callbacks.TQDMProgressBar()]
        ours = fit(folder / name, Module(), loader(8), QUICK, callbacks=callbacks, **arguments)
        assert ours.logger.interventions == {"rollback": wreckings} or rank()
        if not rank():
            summary = read_summary(next((folder / name).rglob("_resilient")))
            assert 0 < summary["goodput"] < 1 and min(summary["seconds"][part] for part in ("rollbacks", "loop")) > 0
        assert (ours.trainer.global_step, ours.trainer.current_epoch) == (12, 3)
        assert len(ours.model.kept) == len(stock.model.kept)
        for own, other in zip(ours.trainer.lr_scheduler_configs, stock.trainer.lr_scheduler_configs):
            assert own.scheduler.last_epoch == other.scheduler.last_epoch
        assert ours.trainer.optimizers[0].param_groups[0]["lr"] == stock.trainer.optimizers[0].param_groups[0]["lr"]
        loops = [run.trainer.fit_loop.state_dict() for run in (ours, stock)]
        assert all(loops[0][key] == loops[1][key] for key in loops[0] if "val_loop" not in key)
        assert rank() or ours.trainer.progress_bar_callback.train_progress_bar.n == 8
        assert all(abs(value) < 20 for row in ours.logger.rows for value in row.values())
        files = [*(folder / name).rglob("*.ckpt")]
        assert rank() or (len(files) == 2 + 1 + 12 and all(map(is_sound, files)))
        assert savers[0].best_model_score == min(savers[0].best_k_models.values()) and is_sound(
            savers[0].best_model_path
        )
        assert torch.load(savers[0].last_model_path)["global_step"] == 12


@pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="needs Lightning 2.6")
def test_a_rollback_rewinds_an_average_of_the_weights(folder):
    class Counter:
        steps = 0

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    class Counting(Module):
        def on_before_optimizer_step(self, optimizer):
            counter.steps += 1

    counter, saver = Counter(), ModelCheckpoint(folder, save_last=True)
    callbacks = [Wrecker(7), pl.callbacks.WeightAveraging(), saver]
    ours = fit(folder, Counting(), loader(5), {**QUICK, "state": {"counter": counter}}, callbacks=callbacks)
    assert ours.logger.interventions == {"rollback": 1} and counter.steps == 10
    assert is_sound(saver.last_model_path) and ours.model.head.weight.isfinite().all()
    fit(
        folder, Module(), loader(5), {}, saver.last_model_path, max_epochs=3, callbacks=[pl.callbacks.WeightAveraging()]
    )


def test_a_rollback_with_a_stream_of_samples_and_at_the_last_step(folder):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(zip(*samples(20).tensors))

    arguments = {"max_epochs": -1, "max_steps": 13, "callbacks": [Wrecker(5, 7, 13)]}
    ours = fit(folder, Module(), DataLoader(Stream(), 4), QUICK, **arguments)
    assert ours.logger.interventions == {"rollback": 3} and ours.model.head.weight.isfinite().all()
    assert ours.trainer.global_step == ours.trainer.lr_scheduler_configs[0].scheduler.last_epoch == 13


@on(2, also=1)
def test_a_stop_leaves_a_good_checkpoint_and_the_reason(folder):
    saver, module = ModelCheckpoint(folder, monitor="val", save_last=True), Module()
    guard = {"recovery": {"snapshot_steps": 3, "trust_steps": 2, "max_rollbacks": 1}}
    with pytest.raises(TrainingStopped, match="rollbacks did not help"):
        fit(folder, module, loader(4), guard, callbacks=[Wrecker(*[9] * 9), saver], max_epochs=4)
    (stopped,), last = folder.glob("stopped-*.ckpt"), torch.load(folder / "last.ckpt")
    assert 0 < last["global_step"] < 8 and stopped.name == f"stopped-step={last['global_step']}.ckpt"
    assert torch.equal(last["state_dict"]["head.weight"], module.head.weight)
    assert all(map(is_sound, [saver.best_model_path, *folder.glob("*.ckpt")]))
    assert rank() or "rollbacks did not help" in (folder / "report.html").read_text()
    for guard in ({}, None):
        resumed = fit(folder, Module(), loader(4), guard, stopped, max_epochs=4)
        assert (resumed.trainer.global_step, resumed.trainer.current_epoch) == (16, 4)


# Checkpoints


@on(1, also=2)
def test_checkpoints_resume_with_the_guard_and_without(folder):
    runs, ema = {}, {"ema_decay": 0.9}
    for name, guard in (("stock", None), ("ours", ema)):
        saver = ModelCheckpoint(folder / name, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        fit(folder / name, Module(0), loader(3), guard, callbacks=[saver])
        runs[name] = fit(folder, Module(0), loader(3), guard, folder / name / "epoch=0.ckpt")
    for source, guard in (("stock", {}), ("ours", None), ("ours", ema)):
        resumed = fit(folder, Module(0), loader(3), guard, folder / source / "epoch=0.ckpt")
        assert same_weights(resumed.model, runs["stock"].model) and resumed.trainer.global_step == 6
    anew = fit(folder, Module(0), loader(3), ema, folder / "stock" / "epoch=0.ckpt")
    with anew.trainer.ema_weights(), resumed.trainer.ema_weights():
        assert not same_weights(anew.model, resumed.model)
    resumed.trainer.save_checkpoint(folder / "after.ckpt")
    assert torch.load(folder / "after.ckpt", weights_only=True)["resilient"]["tensors"]


@pytest.mark.parametrize(("shuffle", "steps"), [(False, [2, 3]), (True, [4])])
def test_under_our_launcher_a_resumed_epoch_goes_on_in_its_data(folder, monkeypatch, shuffle, steps):
    monkeypatch.setattr("resilient.integrations.lightning.data.agent_link", SimpleNamespace(current=object))
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(folder, Module(0), loader(3, shuffle=shuffle), {}, callbacks=[saver])
    for step in steps:
        resumed = fit(folder, Module(0), loader(3, shuffle=shuffle), {}, folder / f"step={step}.ckpt")
        assert same_weights(resumed.model, whole.model), step


def test_weights_that_go_bad_between_two_micro_batches_are_not_saved(folder):
    class WreckAndSave(pl.Callback):
        factors = [1.0, math.nan]

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if not (path := folder / "early.ckpt").exists():
                module.head.weight.data.mul_(self.factors.pop())
                trainer.save_checkpoint(path)

    ours = fit(folder, Module(), loader(4), {}, callbacks=[WreckAndSave()], accumulate_grad_batches=2)
    assert torch.load(folder / "early.ckpt", weights_only=True)["state_dict"]["head.weight"].isfinite().all()
    assert ours.logger.interventions == {"rollback": 1}


def test_a_file_that_the_users_code_saved_outlives_a_rollback(folder):
    class SaveAndWreck(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if trainer.global_step == 2 and not (path := folder / "mine.ckpt").exists():
                trainer.save_checkpoint(path)
                module.head.weight.data.mul_(math.nan)

    ours = fit(folder, Module(), loader(4), {}, callbacks=[SaveAndWreck()])
    assert ours.logger.interventions == {"rollback": 1}
    assert torch.load(folder / "mine.ckpt", weights_only=True)["global_step"] == 2


# Refusals


def test_what_cannot_be_protected_is_refused(folder):
    trainer = build(folder).trainer
    trainer.strategy.__class__ = pl.strategies.FSDPStrategy  # it cannot be made without a GPU
    with pytest.raises(InputError, match="shards the model"):
        protect(trainer)
