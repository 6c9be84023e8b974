"""Writes a recipe's pictures, audio and tables under the run's media folder. The newest replace the last."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from resilient.recipe import Audio, Image, Table
from resilient.storage import optional_write, replace_text, strict


def clean_samples(audio: Audio) -> np.ndarray:
    return np.nan_to_num(np.asarray(audio.samples, dtype=np.float32)).clip(-1, 1)


def plain_rows(table: Table) -> list[list[Any]]:
    return [[cell if isinstance(cell, (int, float)) else str(cell) for cell in row] for row in table.rows]


def _file_stem(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name)[:60]


def write_table(run: Path, name: str, table: Table) -> None:
    """As NAME.csv. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text, path = io.StringIO(), run / f"{_file_stem(name)}.csv"
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell for cell in row]
        for row in [table.columns, *table.rows]
    )
    with optional_write(path):
        replace_text(path, text.getvalue())


def write_media(run: Path, step: int, media: Mapping[str, Image | Audio | Table]) -> None:
    """media/index.json lists the items, in order: name, kind, and a file with a caption or columns with rows."""
    import soundfile

    folder, items = run / "media", []
    with optional_write(folder):
        folder.mkdir(exist_ok=True)
        for number, (name, item) in enumerate(media.items()):
            stem = f"{number:02d}-{_file_stem(name)}"
            if isinstance(item, Image):
                (folder / f"{stem}.png").write_bytes(item.png)
                items.append({"name": name, "kind": "image", "file": f"{stem}.png", "caption": item.caption})
            elif isinstance(item, Audio):
                with (folder / f"{stem}.wav").open("wb") as file:
                    soundfile.write(file, clean_samples(item), item.sample_rate, "PCM_16", format="WAV")
                items.append({"name": name, "kind": "audio", "file": f"{stem}.wav", "caption": item.caption})
            else:
                table: Any = {"name": name, "kind": "table", "columns": list(item.columns), "rows": plain_rows(item)}
                items.append(table)
        replace_text(folder / "index.json", json.dumps(strict({"step": step, "items": items})))
