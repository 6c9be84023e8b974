"""The short way through a step must do what the general way does, whatever befalls the run."""

import contextlib
from unittest.mock import patch

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from resilient import Guard, TrainingStopped
from resilient.common.nests import same
from resilient.guard.routine import Routine
from resilient.guard.step.originals import copy_if_simple
from tests.support.rig import Net, draw, mse, spoilt

STEPS = 110


def with_terms(model, batch):
    loss = mse(model, batch)
    return {"loss": loss, "twice": 2 * loss, "mean": batch["y"].mean()}


def with_a_count(model, batch):
    counted = batch["y"] > -2
    return {"loss": ((model(batch["x"]).float() - batch["y"]).square()[counted].sum(), counted.sum()), "size": 8}


def changing_its_batch(model, batch):
    batch["x"].mul_(2)
    return (model(batch["x"]).float() - batch.pop("y")).square().mean()


class Run:
    """Each public method but `train` is a mishap, which changes the next step."""

    def __init__(self, loss, norm, dropout, scheduled, options):
        torch.manual_seed(0)
        self.model, self._loss = Net(norm, dropout), loss
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, STEPS) if scheduled else None
        self.guard = Guard(self.model, self.optimizer, scheduler, **options)

    def train(self, mishaps):
        reports = []
        try:
            for step in range(STEPS):
                self.batch, self.loss = draw(step), self._loss
                with contextlib.ExitStack() as self.stack:
                    if step in mishaps:
                        getattr(self, mishaps[step])()
                    report = self.guard.step(self.loss, self.batch, range(8 * step, 8 * step + 8))
                reports.append(vars(report))
        except (TrainingStopped, RuntimeError) as error:
            reports.append(str(error))
        return reports, self.model.state_dict(), self.guard.state_dict(), torch.get_rng_state()

    def nan_sample(self):
        self.batch = spoilt(self.batch, [3])

    def huge_sample(self):
        self.batch = spoilt(self.batch, [3], 1e12)

    def hard_batch(self):
        self.batch["y"] *= 8

    def first_draw_and_an_error(self):
        self.stack.enter_context(self.model.embed.register_forward_hook(lambda _, __, x: x + torch.rand_like(x)))
        self.error_in_forward()

    def loss_without_a_gradient(self):
        self.loss = torch.no_grad()(self.loss)

    def nested_batch(self):
        self.batch["more"] = {"of": torch.ones(8)}

    def error_in_forward(self):
        self.stack.enter_context(self.model.head.register_forward_hook(self._out_of_memory_once()))

    def error_in_backward(self):
        self.stack.callback(self.model.embed.weight.register_hook(self._out_of_memory_once()).remove)

    def error_in_the_update(self):
        self.stack.enter_context(self.optimizer.register_step_pre_hook(self._out_of_memory_once()))

    def wrecked_update(self):
        self.stack.enter_context(
            self.optimizer.register_step_post_hook(lambda *_: self.model.head.weight.data.mul_(1e3))
        )

    def pruning(self):
        self.model.head.weight.data[:, :8] = 0

    def freezing(self):
        self.model.embed.requires_grad_(False)

    def eval_mode(self):
        self.model.eval()

    def stray_gradients(self):
        self.model.head.bias.grad = torch.ones(1)

    def zero_rate(self):
        self.optimizer.param_groups[0]["lr"] = 0.0

    def own_autocast(self):
        self.loss = torch.autocast("cpu", torch.bfloat16)(self.loss)

    def new_buffer(self):
        self.model.norm.running_mean = torch.zeros(16)

    def verification(self):
        self.guard.verify()

    def resume(self):
        self.guard.load_state_dict(self.guard.state_dict())

    @staticmethod
    def _out_of_memory_once():
        errors = [torch.OutOfMemoryError("out of memory")]

        def hook(*_):
            if errors:
                raise errors.pop()

        return hook


MISHAPS = [name for name in vars(Run) if name[0] != "_" and name != "train"]
OPTIONS = [{}, {"precision": "bf16"}, {"clip": "norm"}, {"recovery": {"snapshot_steps": 7, "vitals_steps": 30}}]


def compare(mishaps, loss=mse, norm=True, dropout=0.0, scheduled=False, options=None):
    """Returns how many steps took the short way."""
    arguments, short, end = (loss, norm, dropout, scheduled, options or {}), [], Routine.end
    with patch.object(Routine, "end", lambda self: (short.append(self._taken), end(self))):
        routine = Run(*arguments).train(mishaps)
    with patch.object(Routine, "plan", lambda self: None):
        general = Run(*arguments).train(mishaps)
    for own, expected in zip(routine[0], general[0], strict=True):
        assert same(own, expected), (own, expected)
    assert same(routine[1:], general[1:])
    return sum(short)


@pytest.mark.parametrize("loss", [mse, with_terms, with_a_count, changing_its_batch])
def test_most_healthy_steps_take_the_short_way(loss):
    assert compare({}, loss, dropout=0.1) > STEPS // 2


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_mishap_on_the_short_way_ends_as_on_the_general_one(mishap):
    assert compare({65: mishap}) > STEPS // 4


@settings(max_examples=8)
@example({65: "pruning", 70: "wrecked_update"}, mse, False, 0.0, False, {})
@given(
    st.dictionaries(st.integers(30, STEPS - 1), st.sampled_from(MISHAPS), min_size=2, max_size=4),
    st.sampled_from([mse, with_terms, with_a_count, changing_its_batch]),
    st.booleans(),
    st.sampled_from([0.0, 0.1]),
    st.booleans(),
    st.sampled_from(OPTIONS),
)
def test_the_two_ways_agree(mishaps, loss, norm, dropout, scheduled, options):
    compare(mishaps, loss, norm, dropout, scheduled, options)


def test_a_patch_of_backward_sees_every_step():
    model, seen = Net(), set()
    guard, backward = Guard(model, torch.optim.SGD(model.parameters(), 0.01)), torch.Tensor.backward
    with patch.object(torch.Tensor, "backward", lambda loss, **options: (seen.add(step), backward(loss, **options))):
        for step in range(30):
            guard.step(mse, draw(step))
    assert len(seen) == 30


def test_a_lost_device_leaves_the_batch_of_a_short_step(tmp_path):
    model = Net()
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0.01), folder=tmp_path)

    def fatal(model, batch):
        raise RuntimeError("CUDA error: device-side assert triggered")

    for step in range(33):
        guard.step(mse, draw(step))
    with pytest.raises(RuntimeError, match="device-side assert"):
        guard.step(fatal, draw(33))
    assert [path.name for path in (tmp_path / "incidents").iterdir()] == ["attempt-34-rank-0"]


def test_a_step_after_an_interrupted_one_is_whole():
    model = Net()
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0.01))

    def interrupted(model, batch):
        raise KeyboardInterrupt

    for step in range(30):
        guard.step(mse, draw(step))
    with pytest.raises(KeyboardInterrupt):
        guard.step(interrupted, draw(30))
    model.embed.requires_grad_(False)  # which sends the next one the general way
    expected = mse(model, draw(31)).item()
    assert guard.step(mse, draw(31)).loss == expected


def test_only_a_batch_that_shares_nothing_with_its_copy_is_simple():
    x = torch.ones(2)
    batch = {"x": x, "text": ["a", "b"]}
    copied = copy_if_simple(batch)
    assert same(copied, batch) and copied["x"] is not x and copied["text"] is not batch["text"]
    others = [[x, x], [[x]], [x.to_sparse()], [torch.ones(2, requires_grad=True)], [torch.ones(2**21)], x]
    assert [copy_if_simple(own) for own in others] == [None] * len(others)
