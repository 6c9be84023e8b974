"""`python -m resilient.run`, from outside. A command's output ends only when nothing that it started is left."""

import json
import re
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.commands import Command, free_port

SCRIPTS = ROOT / "tests/support/scripts"
WITHOUT_TORCH = "import sys\nfrom tests.support.scripts import faults\nfaults.strike(sys.argv[1:])\n"
SIGHTS = """
import atexit, json, multiprocessing, os, signal, sys

def report():
    main = sys.modules["__main__"]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        tripled = pool.apply(triple, [2])
    print(json.dumps([
        sorted(vars(main).keys() - {"__annotations__"}), __name__, __file__, __package__, __spec__ and __spec__.name,
        sys.argv, sys.path, tripled, multiprocessing.current_process().name, signal.getsignal(signal.SIGTERM),
    ]))

def triple(x):
    return 3 * x

if __name__ == "__main__":
    report()
    atexit.register(lambda: print(json.dumps([triple(1), multiprocessing.parent_process()])))
"""


def start(*words, cwd, **environment):
    return Command("resilient.run", *words, cwd=cwd, env={"TMPDIR": str(cwd), **environment})


def restarts(output):
    return re.findall(r"resilient.run: (.*)\. Restarting all ranks", output)


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(WITHOUT_TORCH)
    return "script.py"


def test_plain_ddp_outlives_each_kind_of_death_and_a_hang(tmp_path):
    faults = ["kill:0", "segfault:1", "device:1", "hang:1"]
    output = start("--nproc-per-node=2", "--hang-timeout=2", SCRIPTS / "plain.py", *faults, cwd=tmp_path).wait()
    killed, crashed, device, hung = restarts(output)
    assert killed.startswith("the process died on rank 0 (killed")
    assert crashed == "the process died on rank 1 (Segmentation fault)"
    assert device == "RuntimeError: CUDA error: unspecified launch failure on rank 1"
    assert re.fullmatch(r"no progress for \d+ s on rank 1, in hang \(faults.py:\d+\)", hung)
    assert "in string_at" in output and "rank 0: waiting in all_reduce" in output
    assert output.count(" finished") == 2
    assert len(set(re.findall(r"draws (.*)", output))) == 10
    assert not [path for path in tmp_path.rglob("*") if "torchinductor" not in path.name]


@pytest.mark.parametrize(
    ("faults", "code", "words"),
    [
        (["bug:0"], 1, "ended on rank 0 with ValueError: a slip of the user's. That is not restarted"),
        (["exit:1"], 7, "ended on rank 1 with SystemExit: 7"),
        (["term:0"], 143, ""),
        pytest.param(["node:0"], -9, "", marks=pytest.mark.slow),
        (["abort:1", "kill:0"], 3, "--max-restarts=1 is used up"),
    ],
)
def test_the_exit_code_says_how_the_script_ended(tmp_path, script, faults, code, words):
    output = start("--nproc-per-node=2", "--max-restarts=1", script, *faults, cwd=tmp_path).wait(code)
    assert words in output and len(restarts(output)) == len(faults) - 1


@pytest.mark.parametrize(
    ("first_line", "words"),
    [
        ("", ["own/sights.py"]),
        pytest.param("", ["-m", "own.sights"], marks=pytest.mark.slow),
        pytest.param("import torch", ["own/sights.py"], marks=pytest.mark.slow),
        pytest.param("import torch", ["-m", "own.sights"], marks=pytest.mark.slow),
    ],
)
def test_the_script_sees_what_python_shows_it(tmp_path, first_line, words):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sights.py").write_text(first_line + SIGHTS)
    words = [*words, "--lr", "a b"]
    seen = start(*words, cwd=tmp_path).wait()
    usual = subprocess.check_output([sys.executable, *words], cwd=tmp_path, env={"PYTHONPATH": ROOT}, text=True)
    assert seen == usual


def test_a_missing_script_is_named(tmp_path):
    assert "there is no script absent.py" in start("absent.py", cwd=tmp_path).wait(2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--master-port", "PORT", "--tee=3", "--log-dir=logs"]])
def test_the_environment_is_torchruns(tmp_path, options):
    (tmp_path / "script.py").write_text("import os, json, torch\nprint('ENV', json.dumps(dict(os.environ)))")
    words = [*(free_port() if own == "PORT" else own for own in options), "--max-restarts=2", "script.py"]
    outputs = [Command(module, *words, cwd=tmp_path).wait() for module in ("resilient.run", "torch.distributed.run")]
    ours, theirs = (json.loads(re.search("ENV (.*)", output)[1]) for output in outputs)
    differing = {name for name in theirs if ours.get(name) != theirs[name]}
    assert differing <= {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
    assert ours.keys() - theirs.keys() <= {"TORCHINDUCTOR_CACHE_DIR"}


@pytest.mark.slow
@pytest.mark.smoke
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_frozen_rank_is_named_and_a_busy_one_is_left_alone(tmp_path, method):
    options = ["--nproc-per-node=2", "--hang-timeout=2", f"--master-port={free_port()}", f"--start-method={method}"]
    output = start(*options, SCRIPTS / "plain.py", "stop:0", "work:1", cwd=tmp_path).wait()
    (frozen,) = restarts(output)
    assert "the process was frozen on rank 0" in frozen and "in strike" in output


@pytest.mark.slow
def test_the_groups_own_timeout_names_the_absent_rank(tmp_path):
    output = start("--nproc-per-node=3", SCRIPTS / "plain.py", "hang:2", cwd=tmp_path, GROUP_TIMEOUT="5").wait()
    assert "on rank 2, in hang" in restarts(output)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "words"), [("bug:1", "rank 1 with ValueError"), ("leave:1", "ended on rank 1, and")])
def test_a_survivors_error_does_not_hide_a_bug(tmp_path, fault, words):
    output = start("--nproc-per-node=2", SCRIPTS / "plain.py", fault, cwd=tmp_path).wait(1)
    assert words in output and not restarts(output)


@pytest.mark.slow
@pytest.mark.parametrize(("way", "ranks"), [("guard", 1), ("guard", 2), ("watch", 2)])
def test_the_guards_timeout_holds_and_its_stop_is_final(tmp_path, way, ranks):
    faults = [f"hang:{ranks - 1}", "kill:0"]
    output = start(f"--nproc-per-node={ranks}", SCRIPTS / "guarded.py", way, *faults, cwd=tmp_path).wait()
    hung, killed = restarts(output)
    assert f"on rank {ranks - 1}, in hang" in hung and "died on rank 0" in killed
    output = start(f"--nproc-per-node={ranks}", SCRIPTS / "guarded.py", way, "nan", cwd=tmp_path).wait(3)
    assert "TrainingStopped" in output and not restarts(output)


def start_nodes(backend, nnodes, count, *words, cwd):
    port = free_port()
    shared = [f"--nnodes={nnodes}", f"--rdzv-backend={backend}", f"--rdzv-endpoint=127.0.0.1:{port}"]
    shared += ["--local-addr=127.0.0.1", "--hang-timeout=3"]
    own = "--node-rank={}" if backend == "static" else "--rdzv-conf=is_host={},last_call_timeout=10"
    return [start(*shared, own.format(n if backend == "static" else n == 0), *words, cwd=cwd) for n in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["static", "c10d"])
@pytest.mark.parametrize(("last", "code"), [("work:0", 0), ("exit:1", 7), ("term:1", 143)])
def test_nodes_restart_and_end_together(tmp_path, backend, last, code):
    nodes = start_nodes(backend, 2, 2, SCRIPTS / "plain.py", "kill:1", "hang:0", last, cwd=tmp_path)
    for node in nodes:
        killed, hung = restarts(node.wait(code))
        assert "died on rank 1" in killed and "on rank 0, in hang" in hung


@pytest.mark.slow
def test_an_elastic_job_goes_on_without_a_lost_node(tmp_path):
    host, other = start_nodes("c10d", "1:2", 2, SCRIPTS / "plain.py", "node:1", cwd=tmp_path)
    output = host.wait()
    other.wait(-9)
    assert restarts(output) == ["the process died on rank 1 (its node does not answer)"]
    assert "group 1 of 1" in output


@pytest.mark.slow
@pytest.mark.parametrize("host", ["transformers", "lightning"])
def test_a_protected_trainer_resumes_from_its_own_newest_whole_checkpoint(tmp_path, host):
    pytest.importorskip(host)
    command = ["--nproc-per-node=2", SCRIPTS / "protected.py", host, "out"]
    undisturbed = start(*command, cwd=tmp_path).wait()
    output = start(*command, 2, 6, "saving-12", cwd=tmp_path).wait()  # among the first job's checkpoints
    assert [re.search(rf"group {group} step (\d+)", output)[1] for group in range(4)] == ["0", "0", "4", "8"]
    assert re.findall("weights .*", output) == re.findall("weights .*", undisturbed)
