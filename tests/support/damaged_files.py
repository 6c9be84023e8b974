"""An input for each kind of failure that tools/fuzz has found, with words of its error. None stands for a result."""

import io
import json
import struct

import pyarrow as pa
import torch
from safetensors.torch import load, save

from resilient.common.pytree import from_json, to_json
from tools.fuzz import checkpoints as saved_state
from tools.fuzz import formats
from tools.fuzz.cases import Case

GONE = object()
DEEP = b"[" * 20_000 + b"]" * 20_000
LHOTSE_CUT = {
    "recording": {"sources": [{"source": "a.wav"}]},
    "supervisions": [{"start": 10**400, "duration": 1}],
}


def sample(target, holding="", **call):
    fitting = (case for case in target.samples() if call.items() <= case.call.items())
    return next(case for case in fitting if any(holding in name for name in case.files)).copy()


def put(nest, path, value):
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("/"))
    node = nest
    for key in parents:
        node = node[key]
    if value is GONE:
        del node[last]
    else:
        node[last] = value
    return nest


def edited(case, name, change, value=None):
    """`change` is the new content, a function of the old one, or a path in the JSON to give `value`."""
    name = max((own for own in case.files if own.endswith(name)), default=name)
    if isinstance(change, bytes):
        case.files[name] = change
    elif callable(change):
        case.files[name] = change(case.files[name])
    elif name.endswith("state.json"):
        case.files[name] = json.dumps(to_json(put(from_json(json.loads(case.files[name])), change, value))).encode()
    elif name.endswith((".pkl", ".pt")):
        torch.save(put(torch.load(io.BytesIO(case.files[name])), change, value), file := io.BytesIO())
        case.files[name] = file.getvalue()
    else:
        case.files[name] = json.dumps(put(json.loads(case.files[name]), change, value)).encode()
    if name.endswith(("state.json", "manifest.json", ".safetensors")):
        saved_state.renew_checksums(case.files, name)
    return case


def replaced_by(kind, case, name):
    del case.files[name]
    case.special[name] = kind
    return case


def with_tensor(part, tensor):
    return lambda data: save({key: tensor.clone() if key.endswith(part) else own for key, own in load(data).items()})


def one_file(name, content, **call):
    if isinstance(content, dict):
        content = formats.arrow_sample(pa.table(content), name.rpartition(".")[2])
    return Case({name: content}, {"path": name, "decode": False, **call})


def tables(target):
    far = pa.array([2**31 - 1], pa.date32())
    described = pa.table({"y": [1]}).replace_schema_metadata({"pandas": '{"columns": [1], "index_columns": []}'})
    yield one_file("a.parquet", formats.arrow_sample(described)), "cannot be read as Parquet"
    yield one_file("a.parquet", {"start": pa.array([2**62], pa.timestamp("us")), "target": [[1.0]]}), "a.parquet"
    yield one_file("a.parquet", {"target": pa.ListArray.from_arrays([0, 1], far)}), "a.parquet"
    yield (
        one_file("a.parquet", {"date": pa.array([0, 2**62], pa.timestamp("us")), "y": [1, 2]}),
        "date value out of range",
    )
    yield one_file("a.csv", b"date,y\n2021-01-01,1" + b"," * 60_000 + b"2\n"), "line 2 has 60,002 cells"
    yield one_file("a.csv", b"date,y\n2021-01-01,1" + b"," * 9000 + b"\n" * 9000), "line 2 has 9,002 cells"
    yield Case({}, {"path": "a.csv"}, {"a.csv": "pipe"}), "not a plain file"
    yield Case({}, {"path": "set"}, {"set/train": "."}), "Name one file"


def speech(target):
    texts = one_file("a.arrow", {"path": ["a.wav", "b.wav"], "text": ["one", "three"]})
    offsets, wild = struct.pack("<3i", 0, 3, 8), struct.pack("<3i", 0, 2**30, 8)
    yield edited(texts.copy(), "a.arrow", lambda data: data.replace(offsets, wild)), "is damaged"
    yield edited(texts.copy(), "a.arrow", lambda data: data[:4] + b"\0\0\0\x7f" + data[8:]), "is damaged"
    yield edited(texts.copy(), "a.arrow", lambda data: data.replace(b"three", b"\xffhree")), "is damaged"
    yield one_file("a.arrow", {"path": ["a.wav"], "day": pa.array([2**31 - 1], pa.date32())}), "is damaged"
    for audio in ({"array": [0.1], "sampling_rate": 2**62}, {"array": 0.1, "sampling_rate": 8000}):
        yield one_file("a.arrow", {"audio": [audio], "text": ["a"]}, decode=True), "its audio cannot be read"
    yield one_file("cuts.jsonl", json.dumps(LHOTSE_CUT).encode(), decode=True), "holds a wrong value"
    yield one_file("a.csv", b"a.wav" + b",a" * 5000), "has 5,001 columns, and the limit is 500"
    yield one_file("a.txt", b" " * 900_000 + b"a"), "is not a corpus index"
    yield edited(sample(target, "b.lab"), "a.txt", b"1 2" + b" " * 900_000 + b"3"), None
    looped = replaced_by("1-2.trans.txt", sample(target, "trans.txt"), "corpus/wavs/1-2.trans.txt")
    yield looped, "is not a plain file"
    yield replaced_by("pipe", sample(target, "metadata.csv"), "corpus/metadata.csv"), "not a plain file"


def checkpoints(target):
    def resumed(*edit, holding="state.json"):
        return edited(sample(target, holding, do="resume elsewhere"), *edit)

    yield resumed("manifest.json", "format", "2"), "manifest.format is '2', not a count"
    yield resumed("manifest.json", "shards/0", "a"), "manifest.shards.0 is 'a', not a mapping"
    yield resumed("manifest.json", "step", 9), "clock.step is 8, not 9"
    yield resumed("state.json", DEEP), "nested too deeply"
    yield resumed("state.json", b'{"array": 0, "dtype": "(30000,9000)f8"}'), "spelled wrongly"
    yield resumed("state.json", "keys/1.weight", "other"), "lacks the tensor model/tensors/other"
    yield resumed("state.json", "state/level/history", "abc"), "level.history is 'abc', not a list"
    yield resumed("state.json", "kept/stream/position", -4), "stream.position is -4, not a count"
    yield resumed("state.json", "kept/batch", GONE), "it lacks batch"
    yield resumed("state.json", "state/scheduler/step", 10**12), "its schedule is ahead"
    yield resumed("state.json", "state/optimizer/param_groups/0/amsgrad", True), "lacks max_exp_avg_sq"
    yield resumed("state.json", "state/optimizer/param_groups/0/differentiable", True), None
    yield resumed("state.json", "state/optimizer/state/a", {}), "its optimizer holds other parameters"
    yield edited(sample(target, do="guard"), ".pkl", "ema/1.running_var", torch.zeros(8, 4)), "EMA of 1.running_var"
    yield resumed("shard-1.safetensors", with_tensor("1.weight", torch.zeros(()))), "do not fit together"
    yield resumed("shard-1.safetensors", with_tensor("/exp_avg", torch.zeros(0))), "checkpoint-8"
    small_moments = sample(target, "5f9a", do="resume")  # a fused AdamW would write past their ends
    yield (
        edited(small_moments, "state.safetensors", with_tensor("/exp_avg", torch.zeros(0))),
        "not a tensor of the shape",
    )
    yield edited(sample(target, "5f9a", do="resume"), "run/checkpoint-009/note.txt", b""), None
    yield edited(sample(target, "5f9a", do="resume"), "run/other/frozen.json", b'{"shards": 1}'), None
    for tensor, words in ((torch.zeros(8, 4, device="meta"), "meta device"), (torch.eye(8, 4).to_sparse(), "sparse")):
        yield edited(sample(target, "weights.pt"), ".pt", "state_dict/0.weight", tensor), words
    yield edited(sample(target, do="guard"), ".pkl", "books/lr_scale", 1e308), "not a number from 0 to 1"
    yield edited(sample(target, do="guard"), ".pkl", "format", GONE), "no guard state"
    yield edited(sample(target, do="guard"), ".pkl", "loss_scale", GONE), "it lacks loss_scale"
    yield edited(sample(target, do="guard"), ".pkl", "clip/variance", -1.0), "clip.variance is -1.0"
    yield edited(sample(target, do="guard"), ".pkl", "ema/0.weight", torch.zeros(3)), "the EMA of 0.weight is (3,)"


def runs(target):
    def of(do, *edit, **call):
        return edited(sample(target, do=do, **call), *edit)

    for last_row in (b'"a"', b'{"attempt": "a"}', DEEP):
        yield of("resume", "metrics.jsonl", last_row + b"\n"), None
    yield of("resume", "events.jsonl", b'{"action": {}}\n'), None
    yield of("resume", "quarantine.jsonl", b'{"index": [], "position": 96}\n'), None
    yield of("resume", "quarantine.tsv", b"7\t" + b"a" * 200_000 + b"\t1\t1\ta\n"), None
    yield replaced_by("folder", sample(target, do="resume"), "run/quarantine.tsv"), "not a plain file"
    yield replaced_by("pipe", sample(target, do="resume"), "run/warnings.json"), None
    yield of("resume", "recipe.json", "metadata", 1), "recipe.json is damaged: metadata is 1"
    for name in ("metrics.jsonl", "events.jsonl", "summary.json"):
        yield of("report", name, DEEP + b"\n"), None
    incident = "attempt-12-rank-0/incident.json"
    yield of("replay", incident, "step", GONE), "it lacks step"
    yield of("replay", incident, "inputs/items/1/1/items/0/1", "a"), "inputs in"
    yield of("replay", "config.yaml", b"\xff"), "config.yaml cannot be read"
    yield of("replay", "config.yaml", b"seed: 0\nrecipe: &a {_target_: a.b, a: *a}"), "config.yaml cannot be read"
    yield of("replay", "config.yaml", b"seed: a\nrecipe: {_target_: a.b}"), "seed is 'a', not a seed"
    for do in ("load", "init_from"):
        yield of(do, "recipe.json", "metadata/options/encoder_layers", 10**9, recipe="tts"), "far larger"
        yield of(do, "recipe.json", "metadata/options/n_fft", 2**31, recipe="asr"), "out of range"
        yield of(do, "recipe.json", "metadata/model/width", 8192, recipe="timeseries"), "far larger"
    yield of("load", "recipe.json", "metadata/reading/colour", 1, recipe="timeseries"), "reading options"
    yield of("load", "recipe.json", "load", "resilient.recipes.audio.decode.load", recipe="asr"), "not the load"
    yield of("load", "best.safetensors", with_tensor("head.bias", torch.zeros(9)), recipe="asr"), "do not fit the model"
    named_final = sample(target, do="load", recipe="asr")
    named_final.files = {name.replace("run/", "final/"): data for name, data in named_final.files.items()}
    yield Case(named_final.files, named_final.call | {"folder": "final"}), None


def weights(target):
    def with_pickle(data):
        return edited(sample(target, "a.pt"), "a.pt", lambda archive: target.with_pickle(archive, lambda _: data))

    yield with_pickle(b"\x80\x02}r\xff\xff\xff\xff."), "no tensors"  # pickle's own memo would grow to 64 GiB
    yield with_pickle(b"\x80\x02})" + b"\x85" * 200_000 + b"Ns."), "no tensors"  # hashing this key would crash
    yield with_pickle(b"\x80\x04\x8e" + (2**40).to_bytes(8, "little")), "damaged"
