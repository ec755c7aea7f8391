import json
import sys
from pathlib import Path

import pytest
from pytest import approx

from torchgd import fit
from torchgd.nn import Adaline
from torchgd.optim import SGD

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and meet on the interface lo")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def found(folder, run_script):
    return json.loads(run_script(Path(__file__).with_name("two_ranks.py"), folder, GLOO_SOCKET_IFNAME="lo").out)


@pytest.mark.parametrize("job", ["uneven_batch_descent", "network_on_the_joined_batch"])
def test_averaging_at_each_step_is_one_process_on_the_joined_batch(found, job):
    (first, second), alone = found[job]["ranks"], found[job]["alone"]
    assert first == second
    for name in ("weights", "loss", "validation_loss", "validation_accuracy"):
        assert first[name] == approx(alone[name], rel=1e-9)


def test_the_fused_engine_on_two_ranks_is_as_accurate_as_on_one(found):
    (first, second), alone = found["digits"]["ranks"], found["digits"]["alone"]
    assert first == second and first["engine"] == "fused" and 2 * first["rows"] == alone["rows"]
    # The sample's 2,000 test digits give an accuracy a standard error of 0.6 points.
    assert first["accuracy"] == approx(alone["accuracy"], abs=0.003 if alone["rows"] == 60_000 else 0.006)


def test_ranks_that_lack_classes_still_learn_them_all(found):
    (first, second), alone = found["digits_by_class"]["ranks"], found["digits_by_class"]["alone"]
    assert first["accuracy"] == second["accuracy"] == approx(alone["accuracy"], abs=0.01)


def test_one_row_beside_hundreds_of_unknown_number_does_not_hang(found):
    first, second = found["uneven_chunks"]["ranks"]
    assert first["weights"] == second["weights"] and (first["steps"], second["steps"]) == (2, 76)
    assert first["loss"][1] < first["loss"][0]


def test_a_hook_on_one_rank_alone_keeps_the_ranks_in_step(found):
    first, second = found["one_rank_has_a_hook"]["ranks"]
    assert first["weights"] == second["weights"] and first["stop_reason"] == second["stop_reason"] == "epochs"


def test_all_ranks_stop_together_and_rank_0_alone_logs(found, folder):
    assert [(len(own["loss"]), own["stop_reason"]) for own in found["one_rank_stops"]["ranks"]] == [(3, "custom")] * 2
    assert [path.name for path in folder.glob("runs*")] == ["runs of rank 0"]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("one_rank_diverges", "DivergenceError"),
        ("one_rank_has_bad_data", "Classes must be 0 to 2"),
        ("optimizers_disagree", "optimizer is ('SGDM'"),
        ("ranks_disagree", "epochs is 2 here and 3 there"),
    ],
)
def test_one_rank_s_trouble_is_an_error_on_both(found, job, message):
    assert [message in error for error in found[job]["ranks"]] == [True, True]


def test_a_dead_rank_ends_the_job_and_it_resumes(found):
    survivor, dead = found["rank_1_dies"]["ranks"]
    assert "lost touch with another rank" in survivor and dead is None
    assert found["resumed"]["ranks"] == [own | {"trained": 3} for own in found["with_a_checkpoint"]["ranks"]]


def test_the_mnist_script_runs_under_torchrun(tmp_path, monkeypatch, torchrun):
    monkeypatch.chdir(tmp_path)
    script = Path(__file__).parents[2] / "scripts" / "train_mnist.py"
    launch = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    options = "--model svm --optimizer adagrad --device cpu --checkpoint saved --json"
    output, messages = torchrun(*launch.split(), script, *options.split(), TORCHGD_DATA=None)
    (record,) = json.loads(output)
    assert record["train_rows"] in (10_000, 60_000) and record["test_accuracy"] > 0.9
    assert messages.count("gradient check passed") == 1
    assert [path.name for path in tmp_path.glob("runs/*")] == [Path(record["run_dir"]).name]
    assert [path.name for path in tmp_path.glob("saved/*")] == ["svm-adagrad.safetensors"]


def test_it_needs_a_process_group(blobs):
    model = Adaline(6, 3)
    with pytest.raises(ValueError, match="init_process_group"):
        fit(model, SGD(model.parameters()), *blobs, distributed=True)
