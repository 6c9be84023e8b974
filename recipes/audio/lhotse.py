"""Lhotse's manifests: cuts, or supervisions with a file of recordings beside them. Each supervision is a clip."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .clip import Clip, Entry, Refused
from .paths import AudioFinder
from .segments import parse_seconds


def is_cut(row: Any) -> bool:
    return isinstance(row, dict) and (isinstance(row.get("supervisions"), list) or str(row.get("type")).endswith("Cut"))


def is_supervision(row: Any) -> bool:
    return isinstance(row, dict) and row.keys() >= {"recording_id", "start", "duration"}


def read_cut(place: str, cut: Mapping[str, Any], find: AudioFinder) -> Iterator[Entry]:
    """A supervision's start counts from that of its cut."""
    if not isinstance(cut.get("recording"), dict):
        yield Refused(place, f"is a {cut.get('type', 'cut')} without a recording of its own")
        return
    whole = {"start": 0, "duration": cut.get("duration"), "channel": cut.get("channel")}
    supervisions = cut.get("supervisions")
    for supervision in supervisions if isinstance(supervisions, list) and supervisions else [whole]:
        yield read_supervision(place, supervision, cut["recording"], find, cut.get("start", 0))


def read_supervision(place: str, supervision: Any, recording: Any, find: AudioFinder, offset: Any = 0) -> Entry:
    try:
        if recording is None:
            raise ValueError(f"its recording, {supervision['recording_id']!r}, is not in the file of recordings")
        if any(transform["name"] != "Resample" for transform in recording.get("transforms") or ()):
            raise ValueError("its recording has transforms, such as a change of speed, which are not applied")
        path, channel = _source(recording["sources"], supervision.get("channel"))
        start = parse_seconds(str(round(float(offset) + float(supervision["start"]), 9)))
        end = round(start + parse_seconds(str(supervision["duration"])), 9)
        text = (supervision.get("text") or "").strip()
        (path + text).encode()
        return Clip(find(path), text, start, end, channel=channel, speaker=str(supervision.get("speaker") or ""))
    except (ValueError, OverflowError) as error:
        return Refused(place, str(error) if str(error).startswith("its ") else f"holds a wrong value ({error})")
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        return Refused(place, f"is not laid out as Lhotse writes it ({error!r})")


def _source(sources: list[dict[str, Any]], wanted: Any) -> tuple[str, int | None]:
    """The file that holds the channel, and the channel's place in it if it holds several."""
    channels = wanted if isinstance(wanted, list) else [] if wanted is None else [wanted]
    holding = [source for source in sources if not channels or channels[0] in source.get("channels", channels)]
    if not holding:
        raise ValueError(f"its recording has no channel {channels[0]}")
    if (source := holding[0]).get("type", "file") != "file":
        raise ValueError(f"its audio is a {source['type']}, which is never run or fetched. Write the audio to a file.")
    held = source.get("channels", [])
    return source["source"], held.index(channels[0]) if len(channels) == 1 < len(held) else None
