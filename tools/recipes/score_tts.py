"""Scores speech by the word error rate of Whisper's transcripts. It needs `pip install transformers`.

Each folder holds a WAV for each line of the text file, named as `resilient.predict` names them. Both sides go through
Whisper's own normaliser of English, so case, punctuation, British spelling and the way to write a number do not count.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

import jiwer
import numpy as np
import soundfile
import soxr

from resilient import InputError, load
from resilient.recipes.audio.mel import Mel
from resilient.recipes.files.text import read_text

RATE = 16000
BATCH = 10
LONGEST = 30  # Seconds. Whisper hears no more at once.


class Whisper:
    """Greedy decoding, told that the speech is English, and given no other hint."""

    def __init__(self, name: str) -> None:
        from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

        logging.set_verbosity_error()
        self.processor = WhisperProcessor.from_pretrained(name)
        self.model = WhisperForConditionalGeneration.from_pretrained(name).eval()

    def hear(self, clips: list[np.ndarray]) -> list[str]:
        features = self.processor(clips, sampling_rate=RATE, return_tensors="pt").input_features
        most = 20 + 8 * max(map(len, clips)) // RATE  # Far more tokens than anyone says. It ends a loop.
        tokens = self.model.generate(features, language="en", task="transcribe", max_new_tokens=most)
        return self.processor.batch_decode(tokens, skip_special_tokens=True)

    def normalise(self, text: str) -> str:
        return self.processor.tokenizer.normalize(text)


def recordings(folder: Path, numbers: list[int]) -> list[Path]:
    found = {int(path.stem): path for path in folder.glob("*.wav") if path.stem.isdecimal()}
    for number in numbers:
        if number not in found:
            raise InputError(f"{folder} has no WAV for line {number}")
        if soundfile.info(found[number]).duration > LONGEST:
            raise InputError(f"{found[number]} is longer than {LONGEST} s, which is all that Whisper hears")
    return [found[number] for number in numbers]


def listen(path: Path, through: Mel | None = None) -> np.ndarray:
    """The samples at Whisper's rate. With `through`, they are turned into mels and back first."""
    channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    samples = channels.mean(1)
    if through:
        samples = through.griffin_lim(through(soxr.resample(samples, rate, through.sample_rate)))
        rate = through.sample_rate
    return soxr.resample(samples, rate, RATE)


def report(name: str, texts: list[str], heard: list[str], normalise: Callable[[str], str]) -> str:
    """The rate is all errors over all words. The sentences with errors follow it."""
    said, heard = list(map(normalise, texts)), list(map(normalise, heard))
    counts = jiwer.process_words(said, heard)
    errors, words = counts.substitutions + counts.deletions + counts.insertions, sum(map(len, counts.references))
    wrong = [f"    said:  {a}\n    heard: {b}" for a, b in zip(said, heard) if a.split() != b.split()]
    return "\n".join([f"{name}: WER {errors / words:.1%} ({errors} of {words} words, {len(said)} sentences)", *wrong])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.recipes.score_tts", description=__doc__)
    parser.add_argument("text", type=Path, help="the sentences, one on each line")
    parser.add_argument("spoken", type=Path, nargs="*", help="folders that resilient.predict wrote")
    parser.add_argument("--reference", type=Path, help="a folder of the teacher's readings, or of true recordings")
    parser.add_argument("--run", help="also score the reference through this run's mels and Griffin-Lim")
    parser.add_argument("--judge", default="openai/whisper-base")
    args = parser.parse_args()
    if not args.reference and (args.run or not args.spoken):
        parser.error("name a folder to score; --run also needs --reference")
    try:
        lines = dict(read_text(args.text).lines())
        if not lines:
            raise InputError(f"{args.text} holds no sentences")
        folders = [*args.spoken, *filter(None, [args.reference])]
        sets = [(str(folder), recordings(folder, list(lines)), None) for folder in folders]
        if args.run:
            sets.append((f"{args.reference} through Griffin-Lim", sets[-1][1], load(args.run).features))
    except (InputError, OSError, soundfile.SoundFileError) as error:
        parser.error(str(error))
    judge = Whisper(args.judge)
    for name, paths, mel in sets:
        heard = []
        for start in range(0, len(paths), BATCH):
            heard += judge.hear([listen(path, mel) for path in paths[start : start + BATCH]])
        print(report(name, list(lines.values()), heard, judge.normalise), flush=True)


if __name__ == "__main__":
    main()
