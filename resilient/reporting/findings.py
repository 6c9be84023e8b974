"""The lists: interventions, saved incidents, and the samples that were not trained on."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from pathlib import Path

from resilient.reporting.columns import number
from resilient.reporting.markup import Markup, badge, note, table, text
from resilient.reporting.run import Intervention, read_list, read_record

MOST_ROWS = 200


def list_interventions(events: list[Intervention]) -> str:
    if not events:
        return ""
    shown = [events[position] for position in _representatives(events)]
    rows = [(event.attempt, badge(event.action), event.cause, event.message) for event in shown]
    cut = f"The first and last of each kind: {len(shown):,} of {len(events):,}. All are in events.jsonl."
    return note(cut * (len(shown) < len(events))) + table(["attempt", "action", "cause", "what happened"], rows, "log")


def _representatives(events: list[Intervention]) -> list[int]:
    """A flood of one kind must not push out the single rollback that matters."""
    if len(events) <= MOST_ROWS:
        return list(range(len(events)))
    kinds: dict[tuple[str, str], list[int]] = defaultdict(list)
    for position, event in enumerate(events):
        kinds[event.action, event.cause].append(position)
    each = max(1, MOST_ROWS // len(kinds) // 2)
    return sorted({p for own in list(kinds.values())[:MOST_ROWS] for p in own[:each] + own[-each:]})


def list_incidents(folder: Path) -> str:
    found = [path.parent for path in folder.glob("incidents/*/incident.json") if not path.parent.name.startswith(".")]
    found.sort(key=lambda path: [int(digits) for digits in re.findall(r"\d+", path.name)])
    rows = []
    for path in found[:MOST_ROWS]:
        record = read_record(folder, path.relative_to(folder) / "incident.json")
        command = f"python -m resilient.replay {shlex.quote(str(path))}"
        what = Markup(f"{text(record.get('message', 'Its record is unreadable.'))}<code>{text(command)}</code>")
        rows.append((number(record.get("step")), record.get("rank"), record.get("precision"), what))
    cut = f"The first {len(rows)} of {len(found):,}. All are in incidents/." * (len(rows) < len(found))
    return (
        note(cut) + table(["step", "rank", "precision", "failure, and how to replay it"], rows, "log") if rows else ""
    )


def list_samples(folder: Path, name: str, columns: list[str]) -> str:
    rows, total = read_list(folder, name, columns, MOST_ROWS)
    which = f"The first {len(rows)} of {total:,}" if len(rows) < total else f"{total:,}"
    return note(f"{which} in {name}.") + table(columns, rows, "log") if rows else ""
