"""Each library's private names stand in one marked place, which checks them."""

import ast
import importlib
import re
import sys
from pathlib import Path

import pytest
import torch

import resilient

PACKAGE = Path(resilient.__file__).parent
PRIVATE = re.compile(r"_[A-Za-z]\w*")
PUBLIC = {
    "_convert_",
    "_target_",
    "_asdict",
    "_current_frames",
    "_exit",
    "_fields",
    "_getframe",
    "_make",
    "_Popen",
    "_replace",
}
MARKED = ("internals.py", "accelerate.py", "deepspeed.py", "fabric.py", "torch_errors.py")
ELSEWHERE = {  # the code also works where these are missing
    "trainer/sharding.py": {"_no_split_modules"},  # of transformers, which the trainer may not import
    "supervision/forkserver.py": {"_dynamo"},  # it is preloaded, by a process that has not imported torch yet
    "supervision/scripts/forking.py": {"_dynamo"},
}


def is_marked(path):
    return "torch_internals" in path.parts or path.name in MARKED


def without_suffixes(source):
    return re.sub(r'(removesuffix\("|})_\w+', r"\1", source)


def foreign_names(source):
    """The private attributes, imports, keywords and strings of a module, but for those that it defines itself."""
    used, own = set(), set()
    for node in ast.walk(ast.parse(without_suffixes(source))):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            own.add(node.name)
        elif isinstance(node, ast.Attribute):
            (own if getattr(node.value, "id", None) in ("self", "cls") else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            used.update((node.module or "").split("."))
        elif isinstance(node, ast.alias):
            used.update(node.name.split("."))
        elif isinstance(node, ast.keyword):
            used.add(node.arg or "")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
            used.update(node.value.split("."))
    return {name for name in used - own - PUBLIC if PRIVATE.fullmatch(name) and not name.startswith("_resilient")}


def test_every_kind_of_use_is_found():
    source = "import a._one\nfrom a._two import _three\nx._four(getattr(x, '_five'), _six=self._own)\ntorch._C"
    assert foreign_names(source) == {"_one", "_two", "_three", "_four", "_five", "_six", "_C"}


def test_no_private_name_is_used_outside_the_marked_places():
    paths = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py") if not is_marked(path)}
    found = {name: foreign_names(path.read_text()) - ELSEWHERE.get(name, set()) for name, path in paths.items()}
    assert not {name: names for name, names in found.items() if names}


@pytest.mark.parametrize(
    ("place", "owner", "name"),
    [
        ("guard.torch_internals.names", "torch", "_foreach_norm"),
        ("guard.torch_internals.fsdp_units", "torch.distributed.fsdp._fully_shard._fsdp_common", "DDPMeshInfo"),
        ("cli.internals", "hydra._internal.utils", "_locate"),
    ],
)
def test_a_name_that_has_gone_is_reported_with_the_versions_that_work(monkeypatch, place, owner, name):
    if "fsdp" in place and torch.__version__ < (2, 13):
        pytest.skip("FSDP2 needs torch 2.13")
    importlib.import_module(place := f"resilient.{place}")
    monkeypatch.delitem(sys.modules, place)
    monkeypatch.delattr(importlib.import_module(owner), name)
    with pytest.raises(resilient.InputError, match=rf"has no {owner}.{name}; the tested versions are \d"):
        importlib.import_module(place)
