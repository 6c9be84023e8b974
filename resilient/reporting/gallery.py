"""The recipe's pictures, audio and tables, embedded so that the page is one file."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Any

from resilient.reporting.markup import note, table, text
from resilient.reporting.run import inside, read_record

MOST_BYTES, MOST_ITEMS, MOST_ROWS = 16 * 2**20, 100, 100
EMBEDDED = {
    "image": (".png", '<img alt="{name}" src="data:image/png;base64,{data}">'),
    "audio": (".wav", '<audio controls aria-label="{name}" src="data:audio/wav;base64,{data}"></audio>'),
}


def draw_gallery(folder: Path) -> str:
    index = read_record(folder, "media/index.json")
    items = [item for item in _listed(index.get("items")) if isinstance(item, dict)]
    figures, room = "", MOST_BYTES
    for item in items[:MOST_ITEMS]:
        if item.get("kind") == "table":
            body = _table(item)
        else:
            body, size = _embed(folder, item, room)
            room -= size
        caption = f"<b>{text(item.get('name'))}</b> {text(item.get('caption'))}"
        kind = "sound" if item.get("kind") == "audio" else "wide"
        figures += f'<figure class="{kind}"><figcaption>{caption}</figcaption>{body}</figure>'
    cut = f" The first {MOST_ITEMS} of {len(items):,}; all are in media/." * (len(items) > MOST_ITEMS)
    return note(f"At step {index.get('step')}.{cut}") + f'<div class="gallery">{figures}</div>' if figures else ""


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _table(item: dict[str, Any]) -> str:
    rows = _listed(item.get("rows"))
    cut = f"The first {MOST_ROWS} of {len(rows):,} rows; all are in media/index.json." * (len(rows) > MOST_ROWS)
    return table(_listed(item.get("columns")), map(_listed, rows[:MOST_ROWS])) + note(cut)


def _embed(folder: Path, item: dict[str, Any], room: int) -> tuple[str, int]:
    """The element, and the bytes that it holds."""
    name = f"media/{item.get('file')}"
    suffix, element = EMBEDDED.get(str(item.get("kind")), (None, ""))
    path = inside(folder, name)
    if not path or path.suffix != suffix:
        return note(f"{name} is not shown: it is no picture or recording inside the run folder."), 0
    if path.stat().st_size > room:
        return note(f"{name} is not shown: it would take the page's media past {MOST_BYTES // 2**20} MiB."), 0
    data = path.read_bytes()
    return element.format(name=text(item.get("name")), data=base64.b64encode(data).decode()), len(data)
