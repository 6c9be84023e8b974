"""Weights & Biases. It never prompts, and logs offline when it has no login or no connection."""

from __future__ import annotations

import io
import logging
import netrc
import os
import secrets
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from resilient.common.alerts import alert, alert_of_warning
from resilient.common.storage import read_rows, replace_text
from resilient.guard.events import ROUTINE_ACTIONS, SHOWN_IN_FULL, Event, as_row
from resilient.guard.exceptions import describe
from resilient.recipe import Audio, Image, Table
from resilient.trainer.settings import Settings
from resilient.trainer.tracking.background import Background
from resilient.trainer.tracking.catching_up import EarlierRows, latest_on_disk, latest_on_server
from resilient.trainer.tracking.media import clean_samples, plain_rows

log = logging.getLogger("resilient")
COLUMNS = ["attempt", "step", "action", "cause", "ranks", "samples", "module", "op", "source", "message"]
TABLE_ROWS, CONNECT_TIMEOUT_S = 1000, 30
PROJECT = "resilient"


def logged_in(own: Any) -> bool:
    """To the server that W&B's own settings name."""
    if own.api_key or own.identity_token_file:
        return True
    try:
        return netrc.netrc(os.environ.get("NETRC")).authenticators(urlsplit(own.base_url).netloc) is not None
    except (OSError, netrc.NetrcParseError):
        return False


class WandbTracker:
    """Rows are logged against `attempt`, never with `step=`: W&B would drop those that follow a rollback."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings, self.folder = settings, folder
        self._attempt = 0  # the highest that W&B has
        self._run: Any = None
        self._root = folder  # of W&B's files
        self._events: deque[dict[str, Any]] = deque(read_rows(folder / "events.jsonl"), TABLE_ROWS)
        self._counts: Counter[str] = Counter()
        self._table_is_stale = bool(self._events)
        self._earlier = EarlierRows(folder)
        self.thread = Background("W&B", self._connect)
        self.thread.later(self._catch_up)

    def _connect(self) -> bool:
        """Our keys win over W&B's own settings, and those over our defaults."""
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        identity, keys = self.folder / "wandb-id.txt", self.settings.wandb
        chosen: dict[str, Any] = {"mode": keys.mode} if keys.mode else {}
        own = wandb.setup(wandb.Settings(silent=True, **chosen)).settings
        if own.mode == "disabled":
            return False
        if not identity.exists():
            replace_text(identity, own.run_id or secrets.token_hex(6))
        self._root = Path(os.environ.get("WANDB_DIR") or self.folder)
        timeout_s = own.init_timeout if "WANDB_INIT_TIMEOUT" in os.environ else CONNECT_TIMEOUT_S

        def start(mode: Any) -> Any:
            # Whatever the environment says, a restart resumes the same run, and the console is already in logs/.
            return wandb.init(
                project=keys.project or own.project or PROJECT,
                entity=keys.entity or own.entity,
                name=keys.name or own.run_name or self.folder.name,
                id=identity.read_text().strip(),
                resume="allow",  # offline, it makes `wandb sync` go on from the step that the server has
                mode=mode,
                dir=self._root,
                config=self.settings.plain(),
                settings=wandb.Settings(silent=True, console="off", init_timeout=timeout_s),
            )

        mode = {"dryrun": "offline", "run": "online"}.get(own.mode, own.mode)
        if mode != "offline" and not logged_in(own):
            mode = "offline"
            log.warning("W&B has no login, so it logs offline; `wandb sync %s/wandb/offline-*` uploads it", self._root)
        try:
            self._run = start(mode)
        except Exception as error:
            if mode == "offline":
                raise
            log.warning("W&B cannot be reached (%s), so it logs offline", describe(error))
            wandb.teardown()
            self._run = start("offline")
        self._run.define_metric("*", step_metric="attempt")
        return True

    def _catch_up(self) -> None:
        """Online, the server's summary says how far the rows have come. Offline, W&B's files do."""
        if not self._earlier:
            return
        run = self._run
        if run.offline:
            latest = latest_on_disk(list(self._root.glob(f"*wandb/*run-*/run-{run.id}.wandb")))
        else:
            latest = latest_on_server(dict(run.summary))
        self._attempt = max(0, latest.get("attempt", 0))
        for row in self._earlier.missing(latest):
            self._log(row)

    def _log(self, row: Mapping[str, Any]) -> None:
        self._attempt = max(self._attempt, row["attempt"])
        self._run.log({name: value for name, value in row.items() if value is not None})

    def row(self, row: Mapping[str, Any]) -> None:
        self.thread.later(lambda: self._log(row))

    def event(self, event: Event, already_listed: bool) -> None:
        def send() -> None:
            if not already_listed:
                self._events.append(as_row(event))
            self._table_is_stale = True
            self._counts[event.action] += 1
            if self._counts[event.action] <= SHOWN_IN_FULL or event.action not in ROUTINE_ACTIONS:
                level = "ERROR" if event.action == "stop" else "WARN"
                self._run.alert(*alert(f"{event.action}: {event.cause}", event.message, level))
                self._send_table()

        self.thread.later(send)

    def warning(self, attempt: int, message: str) -> None:
        self.thread.later(lambda: self._run.alert(*alert_of_warning(message)))

    def _send_table(self) -> None:
        import wandb

        if self._table_is_stale:
            self._table_is_stale = False
            rows = [
                [v if isinstance(v := row.get(key), int) else str(v or "") for key in COLUMNS] for row in self._events
            ]
            self._log({"attempt": self._attempt, "interventions": wandb.Table(columns=list(COLUMNS), data=rows)})

    def media(self, attempt: int, media: Mapping[str, Image | Audio | Table]) -> None:
        def send() -> None:
            self._send_table()
            if media:
                self._log({"attempt": attempt, **{name: _converted(item) for name, item in media.items()}})

        self.thread.later(send)

    def finish(self, summary: Mapping[str, Any]) -> None:
        def finish() -> None:
            with suppress(Exception):
                ending = {"status": summary.get("status"), "attempts": self._attempt}
                known = {key: summary[key] for key in ("warnings", "goodput") if key in summary}
                seconds = {f"seconds/{part}": spent for part, spent in summary.get("seconds", {}).items()}
                self._run.summary.update({**summary.get("metrics", {}), **ending, **known, **seconds})
            self._run.finish(exit_code=int(summary.get("status") != "finished"))

        self.thread.later(self._send_table)
        self.thread.later(finish)
        self.thread.later(None)


def _converted(item: Image | Audio | Table) -> Any:
    import PIL.Image
    import wandb

    if isinstance(item, Image):
        return wandb.Image(PIL.Image.open(io.BytesIO(item.png)), caption=item.caption)
    if isinstance(item, Audio):
        return wandb.Audio(clean_samples(item), sample_rate=item.sample_rate, caption=item.caption)
    return wandb.Table(columns=list(item.columns), data=plain_rows(item), allow_mixed_types=True)
