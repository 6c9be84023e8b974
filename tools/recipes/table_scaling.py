"""Measure how the time and memory of building the time-series recipe grow with the size of a table.

Each file is written and read in processes of their own, so that peak memory belongs to that read alone.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

FORMATS = ["wide.csv", "long.csv", "long.parquet", "monash.tsf", "gluonts.jsonl"]
LENGTH = 10_000


def write(path: Path, size: int) -> None:
    """Hourly random walks, `size` values in all. The rows of a long table are shuffled."""
    rng = np.random.default_rng(0)
    values = (100 + rng.normal(size=(size // LENGTH, LENGTH)).cumsum(1)).round(4)
    names = [f"s{n}" for n in range(len(values))]
    wide = pd.DataFrame(values.T, pd.date_range("2020-01-01", periods=LENGTH, freq="h", name="date"), names)
    if path.stem == "wide":
        wide.to_csv(path)
    elif path.stem == "long":
        long = wide.reset_index().melt("date", var_name="item_id").sample(frac=1, random_state=0)
        (long.to_csv if path.suffix == ".csv" else long.to_parquet)(path, index=False)
    elif path.stem == "monash":
        header = "@attribute series_name string\n@attribute start_timestamp date\n@frequency hourly\n@data\n"
        rows = (f"{name}:2020-01-01 00-00-00:{','.join(map(str, row))}\n" for name, row in zip(names, values))
        path.write_text(header + "".join(rows))
    else:
        entries = ({"start": "2020-01-01", "freq": "h", "target": row.tolist()} for row in values)
        path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure(path: Path, with_pandas: bool) -> tuple[float, float]:
    """CPU seconds, and peak megabytes beyond those of the imports. pandas only reads the file, with its dates."""
    from resilient.recipes.timeseries import build

    memory, start = peak_megabytes(), time.process_time()
    if with_pandas:
        pd.read_csv(path, parse_dates=["date"])
    else:
        build(data=path)
    return time.process_time() - start, peak_megabytes() - memory


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.recipes.table_scaling", description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000_000, 10_000_000], help="values in a table")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    if min(arguments.sizes) < LENGTH:
        parser.error(f"a size must be at least {LENGTH}, the length of one series")

    print(f"{'file':<15}{'values':>12}{'file MB':>9}{'CPU s':>8}{'peak MB':>9}{'pandas: s':>11}{'MB':>6}")
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        for name in arguments.formats:
            for size in arguments.sizes:
                path = Path(folder) / name
                pool.apply(write, (path, size))
                seconds, megabytes = pool.apply(measure, (path, False))
                row = f"{name:<15}{size:>12,}{path.stat().st_size / 1e6:>9.0f}{seconds:>8.2f}{megabytes:>9.0f}"
                if path.suffix == ".csv":
                    row += "{:>11.2f}{:>6.0f}".format(*pool.apply(measure, (path, True)))
                print(row, flush=True)


if __name__ == "__main__":
    main()
