"""TensorBoard and Accelerate's other trackers, each on a thread: neither its delays nor its errors reach training."""

from __future__ import annotations

import io
import logging
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from resilient.errors import InputError
from resilient.guard.exceptions import describe
from resilient.options import unknown
from resilient.recipe import Audio, Image, Table
from resilient.trainer.monitoring.media import clean_samples, plain_rows

log = logging.getLogger("resilient")
BACKLOG = 100_000


def check_trackers(names: Sequence[Any]) -> None:
    if not names:
        return
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for name in map(str, names):
        if name not in LOGGER_TYPE_TO_CLASS:
            raise unknown("tracker", name, LOGGER_TYPE_TO_CLASS)
        if name not in map(str, get_available_trackers()):
            raise InputError(f"log_with names {name}, which is not installed; pip install {name}")


class OtherTracker:
    """Owns one of Accelerate's trackers, which can start only once there is an Accelerator. Its axis is `attempt`."""

    def __init__(self, name: str, folder: Path, config: Mapping[str, Any]) -> None:
        self.name = name
        self._queue: queue.Queue[Callable[[Any], None] | None] = queue.Queue(BACKLOG)
        self._thread = threading.Thread(target=self._work, args=(folder, config), name=name, daemon=True)
        self._thread.start()

    def _work(self, folder: Path, config: Mapping[str, Any]) -> None:
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS

        try:
            kind: Any = LOGGER_TYPE_TO_CLASS[self.name]
            tracker = kind(folder.name, *[str(folder / self.name)] * kind.requires_logging_directory)
            tracker.start()
            tracker.store_init_configuration(dict(_flat(config)))
        except Exception as error:
            log.warning("%s could not start (%s); training goes on without it", self.name, describe(error))
            return
        complained = False
        while job := self._queue.get():
            try:
                job(tracker)
            except Exception as error:
                if not complained:
                    log.warning("%s failed (%s); training goes on", self.name, describe(error))
                complained = True

    def _later(self, job: Callable[[Any], None] | None) -> None:
        if self._thread.is_alive():
            with suppress(queue.Full):
                self._queue.put_nowait(job)

    def row(self, row: Mapping[str, Any]) -> None:
        values = {name: float(value) for name, value in row.items() if value is not None and name != "attempt"}
        self._later(lambda tracker: tracker.log(values, step=row["attempt"]))

    def text(self, attempt: int, name: str, text: str) -> None:
        if self.name == "tensorboard":
            self._later(lambda tracker: tracker.writer.add_text(name, _verbatim(text), attempt))

    def media(self, attempt: int, media: Mapping[str, Image | Audio | Table]) -> None:
        if self.name == "tensorboard":
            self._later(lambda tracker: _write_media(tracker.writer, attempt, media))

    def finish(self) -> None:
        self._later(lambda tracker: tracker.finish())
        self._later(None)

    def wait(self, timeout_s: float) -> None:
        self._thread.join(timeout_s)


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, (int, float)) else str(value)


def _verbatim(text: str) -> str:
    """TensorBoard reads text as Markdown."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def _write_media(writer: Any, attempt: int, media: Mapping[str, Image | Audio | Table]) -> None:
    import PIL.Image

    for name, item in media.items():
        if isinstance(item, Image):
            pixels = np.array(PIL.Image.open(io.BytesIO(item.png)).convert("RGB"))
            writer.add_image(name, pixels, attempt, dataformats="HWC")
        elif isinstance(item, Audio):
            writer.add_audio(name, clean_samples(item), attempt, item.sample_rate)
        else:
            lines = (" | ".join(map(str, row)) for row in [item.columns, *plain_rows(item)])
            writer.add_text(name, _verbatim("\n".join(lines)), attempt)
