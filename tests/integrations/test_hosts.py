"""`protect` in the real hosts, on one rank and on two.

HOST_CASES=word,word runs the cases named so, on every number of ranks that they allow; HOST_CASES=case runs all.
"""

import importlib.util
import os

import pytest
from integrations.cases import run_cases
from ranks import on_ranks


@pytest.mark.timeout(900)
@pytest.mark.parametrize("module, needs", [("transformers_cases", "trl"), ("lightning_cases", "lightning")])
def test_every_case_passes(module, needs):
    if not importlib.util.find_spec(needs):
        pytest.skip(f"{needs} is not installed")
    (results,) = on_ranks(1, run_cases, module, os.environ.get("HOST_CASES", ""), timeout=850)
    assert results
    if failures := [f"{name}:\n{outcome}" for name, outcome in results.items() if outcome]:
        pytest.fail("\n".join(failures), pytrace=False)
