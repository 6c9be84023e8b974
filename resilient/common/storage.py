"""Files that are written whole or not at all, and that hold data only: JSON and safetensors."""

from __future__ import annotations

import json
import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import xxhash

from resilient.common.schema import COUNT, mismatch, parse_json
from resilient.errors import InputError

if TYPE_CHECKING:
    import torch

log = logging.getLogger("resilient")
CHUNK = 1 << 22
LONGEST_LINE = 1 << 26  # of a log
_STRICT = json.JSONEncoder(allow_nan=False, check_circular=False)
_ATTEMPT = re.compile(rb'\{"attempt": (\d{1,18})')
SAFETENSORS_TYPES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL",
    "uint16": "U16", "uint32": "U32", "uint64": "U64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
}  # fmt: skip


def cache_folder() -> Path:
    """Raises OSError if there is none."""
    if chosen := os.environ.get("RESILIENT_CACHE"):
        return Path(chosen).expanduser().absolute()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "resilient").absolute()
    except RuntimeError as error:
        raise OSError("this user has no home folder") from error


def write_chunks(path: Path, chunks: Iterable[Any], durable: bool = True) -> str:
    """Write bytes-like chunks and return their checksum."""
    digest = xxhash.xxh3_128()
    with path.open("wb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    return digest.hexdigest()


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], durable: bool = True) -> str:
    """Write a safetensors file and return its checksum.

    The library's writer refuses tied weights and cannot hash as it goes. This one streams a tensor at a time and
    releases the GIL, so it can run beside training. Files are read with the library.
    """
    return write_chunks(path, _safetensors(tensors), durable)


def checksum_of_tensors(tensors: Mapping[str, torch.Tensor]) -> str:
    """What `write_tensors` would return."""
    return checksum_of(_safetensors(tensors))


def checksum_of(chunks: Iterable[Any]) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def _safetensors(tensors: Mapping[str, torch.Tensor]) -> Iterator[Any]:
    import torch

    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # keeps every tensor aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in ordered:
        kind = SAFETENSORS_TYPES.get(str(tensor.dtype).removeprefix("torch."))
        if kind is None:
            raise TypeError(f"{name} has the type {tensor.dtype}, which safetensors cannot store")
        end = offset + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def chunks() -> Iterator[Any]:
        yield len(text).to_bytes(8, "little") + text
        for _, tensor in ordered:
            if tensor.numel():
                flat = tensor.detach().cpu().to_dense().contiguous()
                data = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
                yield from (data[start : start + CHUNK] for start in range(0, len(data), CHUNK))

    return chunks()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return checksum_of(iter(lambda: file.read(CHUNK), b""))


def replace_text(path: Path, text: str) -> None:
    """Replace a file in one step, so that a reader or a crash never meets half of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        write_chunks(partial, [text.encode(errors="backslashreplace")], durable=False)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def publish(partial: Path, folder: Path) -> None:
    """Give a fully written folder its real name, durably."""
    partial.rename(folder)
    with optional_write(f"the name of {folder} through to the disk"):  # it is there, so writing it again would fail
        descriptor = os.open(folder.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def optional_write(what: object) -> Iterator[None]:
    """A full or failing disk costs this write and a warning, never the run."""
    try:
        yield
    except OSError as error:
        log.warning("could not write %s (%s)", what, error.strerror or error)


def strict(value: Any) -> Any:
    """`value` with null for each non-finite number, which JSON cannot spell."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    return [strict(item) for item in value] if isinstance(value, (list, tuple)) else value


def check_size(path: Path, limit: int) -> None:
    """For a file that is about to be read whole. Raises InputError."""
    if (size := path.stat().st_size) > limit:
        raise InputError(f"{path} is too large: it has {size:,} bytes, and the limit is {limit >> 20} MiB")


def read_line(file: IO[bytes]) -> bytes:
    """The rest of the line. Raises InputError for one that is too long for a row."""
    if len(line := file.readline(LONGEST_LINE + 1)) > LONGEST_LINE:
        raise _line_too_long(file.name)
    return line


def _line_too_long(path: object) -> InputError:
    return InputError(f"{path} has a line that is too long: the limit is {LONGEST_LINE >> 20} MiB")


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a JSON-lines log, without one that a kill or a running job has left unfinished."""
    if path.is_file():
        with path.open("rb") as file:
            while line := read_line(file):
                try:
                    row = parse_json(line)
                except ValueError:
                    continue
                if isinstance(row, dict):
                    yield row


def cut_back(path: Path, attempt: int) -> None:
    """End a log before its first row of a later attempt. A `RowLog` that has it open goes on from there."""
    with path.open("r+b") as file:
        while line := file.readline(LONGEST_LINE):
            if (start := _ATTEMPT.match(line)) and int(start[1]) > attempt:
                file.truncate(file.tell() - len(line))
                return


def _line_of(row: dict[str, Any]) -> bytes:
    try:
        return _STRICT.encode(row).encode() + b"\n"
    except ValueError:
        return json.dumps(strict(row)).encode() + b"\n"


class RowLog:
    """An append-only JSON-lines file. `last` is the last row that it held when it was opened."""

    def __init__(self, path: Path) -> None:
        self.path, self._failing = path, False
        self._file: IO[bytes] | None = None
        self.last: dict[str, Any] = {}
        with suppress(OSError):  # a full disk may refuse a new file; `append` tries again
            self._file = self._open()

    def _open(self) -> IO[bytes]:
        file = self.path.open("a+b", buffering=0)
        for length in (CHUNK, LONGEST_LINE):
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - length))
            *lines, torn = file.read().split(b"\n")
            if lines or not start:
                break
        else:
            file.close()
            raise _line_too_long(self.path)
        if torn:
            file.truncate(start + sum(len(line) + 1 for line in lines))
        with suppress(ValueError):
            last = parse_json(lines[-1]) if lines else {}
            self.last = {} if mismatch(last, {"attempt?": COUNT, "step?": COUNT}) else last
        return file

    def append(self, row: dict[str, Any]) -> None:
        self._write(_line_of(row))

    def extend(self, rows: Iterable[dict[str, Any]]) -> None:
        self._write(b"".join(map(_line_of, rows)))

    def _write(self, lines: bytes) -> None:
        try:
            self._file = self._file or self._open()
            written = self._file.write(lines)
            if written < len(lines):
                self._file.truncate(self._file.tell() - written)
                raise OSError("no room left")
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("could not write to %s (%s)", self.path, error.strerror or error)
            self._failing = True
