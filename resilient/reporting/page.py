"""Puts the page together and writes it: the verdict, the charts, the lists of what happened, and the recipe's media."""

from __future__ import annotations

import base64
import logging
import re
import shlex
from collections import Counter, defaultdict
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from resilient.common.ownership import replace_own
from resilient.common.run_folder import WARNINGS
from resilient.common.storage import replace_text
from resilient.common.timeline import PARTS
from resilient.reporting.charts import attempt_axis, draw_charts
from resilient.reporting.heat_maps import draw_maps
from resilient.reporting.markup import Markup, badge, figure, note, section, table, text
from resilient.reporting.run import Intervention, Run, inside, listed, number, read_list, read_record, read_run

log = logging.getLogger("resilient")
LONGEST_CONFIG = 50_000
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
AXIS = "Across: attempts, which go on counting when a rollback or a restart takes the step back."
MAPS = (
    "A measurement is shown until the next one, or a rollback. Colours are on a log scale, and values beyond it get "
    "the colour of its end. A blank was not measured, or not finite."
)
STATUSES = ("finished", "stopped", "interrupted")
MOST_METRICS = 40
MOST_ROWS, MOST_SAMPLES = 200, 10
MOST_BYTES, MOST_ITEMS, MOST_TABLE_ROWS = 16 * 2**20, 100, 100
EMBEDDED = {
    "image": (".png", '<img alt="{name}" src="data:image/png;base64,{data}">'),
    "audio": (".wav", '<audio controls aria-label="{name}" src="data:audio/wav;base64,{data}"></audio>'),
}


def write_report(folder: Path, out: Path | None = None, running: bool | None = None) -> Path:
    """Replace `out` in one step. By default it is report.html in the folder, which is replaced only if it is ours.

    `running` says whether a job holds the folder, if the caller knows. The lock is not looked at here, because a
    training process that closed that file would lose its lock.
    """
    replace = replace_text if out else replace_own
    replace(out := out or folder / "report.html", render(folder, running))
    return out


def write_closing_report(folder: Path, out: Path | None = None, running: bool | None = None) -> None:
    """At the end of a run. No failure here, not even a lack of memory, may take the place of how the run ended."""
    try:
        write_report(folder, out, running)
    except Exception as error:
        reason = "memory ran out" if isinstance(error, MemoryError) else f"{type(error).__name__}: {error}"
        log.warning("report.html could not be written (%s); try `python -m resilient.report %s`", reason, folder)


def render(folder: Path, running: bool | None) -> str:
    run = read_run(folder)
    x = attempt_axis(run)
    charts, maps = draw_charts(run, x), draw_maps(run, x)
    body = [
        draw_verdict(run, running),
        section("Course of the run", charts and note(AXIS) + charts),
        section("Where the time went", list_time(run)),
        section("Interventions", list_interventions(run.events)),
        section("Spikes of the loss", list_spikes(run)),
        section("Layers over time", maps and note(MAPS) + maps),
        section("Incidents", list_incidents(folder)),
        section("Quarantined samples", list_samples(folder, "quarantine.tsv", ["index", "name", "step", "reason"])),
        section("Left out on reading", list_samples(folder, "left_out.tsv", ["name", "reason"])),
        section("From the recipe", draw_gallery(folder)),
        section("Configuration", _configuration(folder)),
    ]
    main = '<main class="with-maps">' if maps else "<main>"
    style = resources.files("resilient.reporting").joinpath("page.css").read_text("utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f"<title>{text(folder.resolve().name)}: run report</title><style>\n{style}</style></head>\n"
        f"<body>{main}\n{''.join(body)}</main></body></html>\n"
    )


def _configuration(folder: Path) -> str:
    if not (path := inside(folder, "config.yaml")):
        return ""
    content = text(path.read_text("utf-8", "replace"), LONGEST_CONFIG)
    return f"<details><summary>config.yaml</summary><pre>{content}</pre></details>"


def draw_verdict(run: Run, running: bool | None) -> str:
    status, headline, reason = _outcome(run, running)
    counts = Counter(event.action for event in run.events).most_common(20)
    badges = " ".join(badge(action, f"{count:,} {action}") for action, count in counts) or "No interventions."
    warnings = list(read_record(run.folder, WARNINGS).values())[:MOST_METRICS]
    tiles = "".join(f"<div><dt>{text(name)}</dt><dd>{text(value)}</dd></div>" for name, value in _figures(run))
    return (
        f'<header class="{status}"><p class="note">{text(run.folder.resolve().name)}</p><h1>{text(headline)}</h1>'
        + (f'<p class="reason">{text(reason)}</p>' if reason else "")
        + "".join(f'<p class="reason"><b>Warning.</b> {text(warning)}</p>' for warning in warnings)
        + f"<p>{badges}</p></header><dl>{tiles}</dl>\n"
    )


def _outcome(run: Run, running: bool | None) -> tuple[str, str, object]:
    if (status := run.summary.get("status")) in STATUSES:
        return (
            status,
            f"{status.capitalize()} at step {figure(number(run.summary.get('step')))}",
            run.summary.get("reason"),
        )
    steps = run.rows["step"]
    where = f"at step {figure(steps[-1])}" if steps.size else "before the first step"
    if running:
        return "running", f"Running, {where}", "This is the run so far. Make the report again for more."
    if run.is_guards or not any(inside(run.folder, name) for name in ("metrics.jsonl", "config.yaml")):
        last = run.events[-1] if run.events else None
        if last and last.action == "stop" and not (run.rows["attempt"] > last.attempt).any():
            return "stopped", f"Stopped at step {figure(last.step)}", last.message
        if steps.size:
            return "unknown", f"Trained to step {figure(steps[-1])}", None
        return "unknown", "A guard's record", "The curves and the outcome are with the script that used the guard."
    if running is None:
        return "unknown", f"Unfinished, {where}", "The run has written no summary: it is running, or it was killed."
    advice = "The run has no summary, and no process holds its folder. Run the same command again to resume it."
    return "killed", f"Killed {where}", advice


def _figures(run: Run) -> list[tuple[str, object]]:
    rows, summary = run.rows, run.summary
    figures: list[tuple[str, object]] = []
    applied = np.isfinite(rows["train/loss"])
    if applied.size:
        figures += [
            ("attempts", float(rows["attempt"][-1])),
            ("updates abandoned", float((applied & rows["abandoned"]).sum())),
            ("attempts without an update", float((~applied).sum())),
        ]
    if run.time_spent:
        figures.append(("goodput", f"{run.time_spent['goodput']:.1%}"))
    named = {"world_size": "ranks", "best_step": "best step by validation", "checkpoint": "newest checkpoint"}
    facts = [(label, summary[key]) for key, label in named.items() if summary.get(key) is not None]
    if summary.get("best_score") is not None:
        facts.insert(0, (f"{'highest' if run.higher_is_better else 'lowest'} {run.selected}", summary["best_score"]))
    if not isinstance(metrics := summary.get("metrics"), dict):
        logs = {"train/loss": rows, "val/loss": run.validation, run.selected: run.validation}
        kept = {name: log[name][np.isfinite(log[name]) & ~log["abandoned"]] for name, log in logs.items()}
        metrics = {name: float(values[-1]) for name, values in kept.items() if values.size}
    return [*list(metrics.items())[:MOST_METRICS], *figures, *facts]


def list_time(run: Run) -> str:
    seconds = run.time_spent.get("seconds", {})
    if not (total := sum(seconds.values())):
        return ""
    rows = [(PARTS[part], f"{spent:,.2f}", f"{spent / total:.1%}") for part, spent in seconds.items()]
    return note("From the first step on, while a job ran.") + table(["spent on", "seconds", "share"], rows)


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


def list_spikes(run: Run) -> str:
    rows = []
    for spike in run.spikes:
        steps = figure(spike.step) + f" to {figure(spike.last_step)}" * (spike.last_step > spike.step)
        more = len(spike.samples) - MOST_SAMPLES
        samples = [text(sample, 200) for sample in spike.samples[:MOST_SAMPLES]] + [f"and {more:,} more"] * (more > 0)
        rows.append((spike.attempt, steps, spike.loss, spike.usual, Markup("\n".join(samples) or "No samples named.")))
    cut = f"The highest {len(rows)} of {run.spike_count:,}. All are in spikes.jsonl." * (len(rows) < run.spike_count)
    return note(cut) + table(["attempt", "steps", "peak", "before", "samples"], rows, "log") if rows else ""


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


def draw_gallery(folder: Path) -> str:
    index = read_record(folder, "media/index.json")
    items = [item for item in listed(index.get("items")) if isinstance(item, dict)]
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


def _table(item: dict[str, Any]) -> str:
    rows = listed(item.get("rows"))
    shown = rows[:MOST_TABLE_ROWS]
    cut = f"The first {len(shown)} of {len(rows):,} rows; all are in media/index.json." * (len(shown) < len(rows))
    return table(listed(item.get("columns")), map(listed, shown)) + note(cut)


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
