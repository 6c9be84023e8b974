"""Fine-tunes a pretrained recogniser on five speakers of the spoken digits, and tests it on the sixth, for each one.

The sixth speaker is only the run's test_data, so it has no part in choosing the weights. Each result is added to
OUT/results.jsonl, and a speaker that is there already is skipped.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from resilient.common.storage import read_rows
from tools.recipes.fsdd_manifests import WORDS

SPEAKERS = ("nicolas", "yweweler", "george", "theo", "jackson", "lucas")


def write_manifest(path: Path, clips: list[Path]) -> Path:
    rows = ({"audio_filepath": str(clip), "text": WORDS[int(clip.name[0])]} for clip in clips)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def measure(clips: list[Path], speaker: str, out: Path, overrides: list[str]) -> dict[str, object]:
    train = write_manifest(out / f"not-{speaker}.jsonl", [clip for clip in clips if f"_{speaker}_" not in clip.name])
    test = write_manifest(out / f"{speaker}.jsonl", [clip for clip in clips if f"_{speaker}_" in clip.name])
    keys = [f"recipe.data={train}", f"recipe.test_data={test}", f"run_dir={out / speaker}", "wandb.mode=disabled"]
    subprocess.run([sys.executable, "-m", "resilient.train", "+exp=asr_pretrained", *keys, *overrides], check=True)
    summary = json.loads((out / speaker / "summary.json").read_text())
    for weights in [*(out / speaker).glob("checkpoint-*"), out / speaker / "final"]:
        shutil.rmtree(weights)
    rates = {name: value for name, value in summary["metrics"].items() if name.endswith("/wer")}
    return {"speaker": speaker, "best_step": summary["best_step"], **rates}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.recipes.measure_new_speaker", description=__doc__)
    parser.add_argument("fsdd", type=Path, help="the folder that holds recordings/")
    parser.add_argument("out", type=Path, help="the folder to write to")
    parser.add_argument("overrides", nargs="*", help="keys of the training command")
    parser.add_argument("--pretrained", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--speakers", nargs="+", choices=SPEAKERS, default=SPEAKERS)
    args = parser.parse_args()
    if not (clips := sorted((args.fsdd / "recordings").resolve().glob("[0-9]_*_*.wav"))):
        parser.error(f"{args.fsdd / 'recordings'} holds no recordings")
    args.out.mkdir(parents=True, exist_ok=True)
    results = args.out / "results.jsonl"
    for speaker in args.speakers:
        if all(row["speaker"] != speaker for row in read_rows(results)):
            row = measure(clips, speaker, args.out.resolve(), [f"recipe.pretrained={args.pretrained}", *args.overrides])
            with results.open("a") as file:
                print(json.dumps(row), file=file)
    print(results.read_text(), end="")


if __name__ == "__main__":
    main()
