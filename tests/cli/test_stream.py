"""`train --stream`, with parts and shards so small that a file of a few thousand rows has many."""

import csv
import errno
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock
from sklearn.datasets import dump_svmlight_file

import torchgd
from torchgd.data import Reading
from torchgd.runtime import limits, storage
from torchgd.tables.notes import Notes
from torchgd.tables.read import files
from torchgd.tables.shards import cache, conversion, shard_file
from torchgd.tables.shards import disk_shuffle as piles
from torchgd.tables.train import fitting, streaming
from torchgd.tables.train.examples import Recipe
from torchgd.tables.train.options import Splitting

ROWS = 3000
QUICK = "train rows.csv --target kind --ignore price --stream --epochs 3"


@pytest.fixture(autouse=True)
def small_shards(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(files, "PART_BYTES", 20_000)
    monkeypatch.setattr(files, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(piles, "PILE_BYTES", 40_000)
    monkeypatch.setattr(conversion, "TEXT_BYTES", 10_000)


def write(name, rows):
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


@pytest.fixture
def table(cli):
    """Sorted by class, with columns whose first rows mislead, and faults far down."""
    random = np.random.default_rng(0)
    size, town = random.normal(50, 10, ROWS).round(1), random.integers(3, size=ROWS)
    price = (2 * size + 10 * town + random.normal(0, 5, ROWS)).round(2)
    rows = [
        [index, size[row], "nsw"[town[row]], "" if index < 1500 else row % 40, price[row], "ABC"[index * 3 // ROWS]]
        for index, row in enumerate(np.argsort(price))
    ]
    rows[2000][1], rows[2900][1], rows[2500][5], rows[2600] = "lots", "few", "", ["short"]
    write("rows.csv", [["row", "size", "town", "late", "price", "kind"], *rows])
    return rows


def weights(path):
    estimator = torchgd.load(path).estimator
    return np.append(estimator.coef_, estimator.intercept_)


def both_ways(cli, command):
    return cli(f"{command} --out memory --json").json(), cli(f"{command} --stream --out streamed --json").json()


@pytest.mark.parametrize("task", ["kind --ignore price -C 0.01 --balanced", "price --ignore kind --alpha 300"])
def test_a_sorted_table_gives_the_model_that_memory_does(cli, table, task):
    memory, streamed = both_ways(cli, f"train rows.csv --holdout 0 --target {task}")
    for key in ("columns", "rows_read", "train_rows", "features"):
        assert streamed[key] == memory[key]
    assert sorted(streamed["notes"]) == sorted(memory["notes"])
    assert any("line 2002, column 'size' (and 1 more): 'lots'" in note for note in streamed["notes"])
    for ours, theirs in zip(*(torchgd.load(name).features for name in ("streamed", "memory")), strict=True):
        assert list(vars(ours).values()) == [pytest.approx(value) for value in vars(theirs).values()]
    np.testing.assert_allclose(weights("streamed"), weights("memory"), atol=0.03 * np.abs(weights("memory")).max())


@pytest.mark.parametrize("width", [4, 60], ids=["dense", "sparse"])
def test_libsvm_features_may_be_of_any_size(cli, width):
    random = np.random.default_rng(0)
    X = random.normal(size=(ROWS, width)) * (random.random((ROWS, width)) < 4 / width)
    X[:, 0] = random.normal(size=ROWS)
    y = np.where(X.sum(1) + random.normal(size=ROWS) > 0, 1, -1)
    X = X * 10.0 ** (np.arange(width) % 4 - 1) + 500 * (np.arange(width) == 0)
    dump_svmlight_file(X[np.argsort(y)], np.sort(y), "rows.svm", zero_based=False)
    memory, streamed = both_ways(cli, "train rows.svm --test rows.svm")
    assert streamed["accuracy"] == pytest.approx(memory["accuracy"], abs=0.003)


@pytest.mark.parametrize("where", ["", "--stream"])
def test_a_libsvm_regression_keeps_its_digits_though_its_first_labels_look_like_classes(cli, where):
    late = np.maximum(np.arange(2 * ROWS) - ROWS, 0) / 200
    Path("rows.svm").write_text("".join(f"{own} 1:{1.7e9 + own:.3f}\n" for own in late))
    assert cli(f"train rows.svm --json {where}").json()["rmse"] < 0.01


@pytest.mark.parametrize("options", ["", "--stream", "--model logistic"])
def test_libsvm_timestamps_keep_their_seconds(cli, options):
    Path("rows.svm").write_text("".join(f"{int(second > 250)} 1:{1_700_000_000 + second}\n" for second in range(600)))
    assert cli(f"train rows.svm --json --out m {options}").json()["converged"]
    assert cli("evaluate m rows.svm --json").json()["accuracy"] == 1


def hard_table(kind):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, ROWS))
    if kind == "rare class":
        return a, b, np.where(a + b + random.normal(0, 0.3, ROWS) > 3.7, "yes", "no")
    if kind == "outlier":
        return np.where(np.arange(ROWS) == 7, 1e7, a), b, (a + 3 * b).round(3)
    return a, a + b / 500, b.round(3) if kind == "difference" else np.where(b > 0, "up", "down")


@pytest.mark.parametrize("kind", ["difference", "sign of a difference", "rare class", "outlier"])
def test_what_slows_descent_down_does_not_change_the_model(cli, kind):
    write("hard.csv", [["a", "b", "y"], *zip(*hard_table(kind), strict=True)])
    options = "--holdout 0.9" if kind == "outlier" else "--holdout 0" + " -C 1000" * (kind != "difference")
    both_ways(cli, f"train hard.csv --target y {options}")
    memory, streamed = (
        np.loadtxt(
            cli(f"predict {name} hard.csv" + " --scores" * ("-C" in options)).out.splitlines(),
            delimiter=",",
            skiprows=1,
            usecols=-1,
        )
        for name in ("memory", "streamed")
    )
    np.testing.assert_allclose(streamed, memory, atol=0.02 * memory.std())


def test_a_wide_table_is_as_good_as_its_numbers(cli):
    shops = [f"shop {row % 600}" for row in range(ROWS)]
    write("hard.csv", [["shop", "a", "b", "y"], *zip(shops, *hard_table("sign of a difference"), strict=True)])
    memory, streamed = both_ways(cli, "train hard.csv --target y -C 1000 --category shop --holdout 0 --test hard.csv")
    assert streamed["accuracy"] == pytest.approx(memory["accuracy"], abs=0.002)
    assert streamed["accuracy"] > 0.97


def test_text_is_hashed_and_keeps_its_words(cli):
    draw = np.random.default_rng(0)
    notes = [" ".join([f"w{word}" for word in draw.integers(300, size=5)]) for _ in range(600)]
    write(
        "a.csv",
        [["note", "mood"], *([f"{note} {['glad', 'sad'][i // 300]}", i // 300] for i, note in enumerate(notes))],
    )
    record = cli("train a.csv --target mood --holdout 0 --stream --out streamed --json").json()
    assert record["influential"][0]["feature"] == '"glad"'
    assert cli("evaluate streamed a.csv --json").json()["accuracy"] == 1
    cli("train a.csv --target mood --holdout 0 --model naive-bayes --out memory")
    hashed, plain = (torchgd.load(name).features[0] for name in ("streamed", "memory"))
    assert sorted(hashed.idf) == pytest.approx(sorted(plain.idf))


def test_held_out_rows_are_a_share_of_each_class_and_the_features_know_all_the_rows(cli, table):
    record = cli(f"{QUICK} --out m --json").json()
    assert [row["rows"] for row in record["classes"]] == [200, 200, 200]
    assert (record["train_rows"], record["baseline"]["accuracy"]) == (ROWS - 2, pytest.approx(1 / 3))
    cli(f"{QUICK} --out all --holdout 0")
    assert torchgd.load("m").features[0].mean == pytest.approx(torchgd.load("all").features[0].mean)
    assert torchgd.load("m").estimator.n_samples_seen_ == ROWS - 2


def test_predict_and_evaluate_in_parts_equal_the_whole(cli, table, monkeypatch):
    cli("train rows.csv --target kind --holdout 0 --out m")
    # In the last parts alone, most labels are unknown and no size is a number. The file as a whole is sound.
    odd = [[0, "big", "e", 1, 1, "Z"]] * 2000
    write("new.csv", [["row", "size", "town", "late", "price", "kind"], *table, *odd])
    commands = ["predict m new.csv --scores --keep row", "evaluate m new.csv --json"]
    in_parts = [cli(command) for command in commands]
    monkeypatch.setattr(files, "PART_BYTES", 10**7)
    predicted, scored = (cli(command) for command in commands)
    assert (in_parts[0].status, in_parts[0].out) == (0, predicted.out)
    assert sorted(in_parts[0].err.splitlines()) == sorted(predicted.err.splitlines())
    assert in_parts[1].json() | {"notes": 0} == scored.json() | {"notes": 0}


def test_a_late_fault_leaves_no_predictions_and_costs_no_training(cli, table):
    Path("bad.csv").write_text(Path("rows.csv").read_text() + '1,"2\n')
    result = cli(f"{QUICK} --test bad.csv --out m")
    assert (result.status, "line 3002" in result.err) == (1, True)
    assert cli("predict m rows.csv").status == 0
    assert cli("predict m bad.csv")[:2] == (1, "")


def test_the_cache_is_used_until_the_file_or_an_option_changes(cli, table):
    def converts(options=""):
        result = cli(f"train rows.csv --target kind --stream --epochs 1 --holdout 0 --out m {options}")
        assert (result.status, "'lots' is not a number" in result.err) == (0, True), result.err
        return "Converting" in result.err

    assert (converts(), converts("-C 2"), converts("--ignore town")) == (True, False, True)
    facts, text = Path("rows.csv").stat(), Path("rows.csv").read_bytes()
    Path("rows.csv").write_bytes(text.replace(b"\n1500,", b"\n1501,"))
    os.utime("rows.csv", ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert converts("--ignore town")
    (shards,) = Path("cache/shards").glob("*.shards")
    with shards.open("r+b") as file:
        file.seek(2000)
        file.write(bytes(512))
    assert (converts("--ignore town"), converts("--ignore town")) == (True, False)
    os.truncate(shards, 5000)
    assert converts("--ignore town")
    for blank in (0, 4, 5000):  # as a crash can leave it
        shards.write_bytes(bytes(blank))
        assert converts("--ignore town")


def test_the_cache_clears_up_after_itself_and_nothing_else(cli, table, monkeypatch):
    shards = cache.cache_path(Path("rows.csv"), Path("mine"))
    (scratch := shards.with_suffix(".scratch")).mkdir(parents=True)
    for file in (scratch / "7.pile", scratch / "draft", scratch / "letter.txt", shards):
        file.write_text("precious")
    assert "left alone" in cli(f"{QUICK} --cache mine").err
    assert shards.read_text() == "precious"
    shards.unlink()

    def no_room(self, array):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(shard_file.ShardWriter, "_put", no_room)
    result = cli(f"{QUICK} --cache mine")
    assert (result.status, "No space left on device. --cache" in result.err) == (1, True)
    assert ([file.name for file in scratch.iterdir()], shards.exists()) == (["letter.txt"], False)


def opened(tick=lambda status: None):
    recipe = Recipe("kind", Reading(), Splitting(), {}, "auto")
    return shard_file.ShardSource(*cache.open_cache(Path("rows.csv"), recipe, Path("rows.shards"), tick, Notes(False)))


def test_one_process_converts_and_the_other_waits(table):
    lock, statuses = FileLock("rows.lock", thread_local=False), []

    def tick(status):
        statuses.append(status)
        lock.release()

    lock.acquire()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(opened, [tick, tick])
    assert statuses[0].startswith("waiting")
    assert (statuses.count(f"{ROWS:,} rows read"), first.fingerprint) == (1, second.fingerprint)


def test_a_file_that_changes_meanwhile_is_not_cached(table):
    with pytest.raises(ValueError, match="changed while it was being read"):
        opened(lambda status: os.utime("rows.csv", (1, 1)))
    assert not Path("rows.shards").exists()


@pytest.mark.parametrize("ranks", [1, 3, 50])
def test_ranks_get_even_shares_of_all_the_rows(table, ranks):
    data = opened()
    for trained, held, total in ((True, False, ROWS - 602), (False, True, 600), (True, True, ROWS - 2)):
        shares = [
            [(span.shard, row) for span in data.row_ranges(trained, held, rank, ranks) for row in range(*span[1:])]
            for rank in range(ranks)
        ]
        assert len(set().union(*shares)) == sum(map(len, shares)) == total
        assert np.ptp(list(map(len, shares))) <= 1


def test_a_run_that_is_cut_short_at_each_save_resumes_to_the_same_bits(cli, table, monkeypatch):
    unbroken, write = cli(f"{QUICK} --out unbroken --json").json(), storage.write

    def write_and_die(path, kind, content):
        write(path, kind, content)
        if kind == "checkpoint" and len(tries) < 5:
            raise OSError("killed")

    monkeypatch.setattr(storage, "write", write_and_die)
    command, tries = f"{QUICK.replace('--stream', '--checkpoint state')} --out resumed --json", []
    while len(tries) < 6:
        tries.append(cli(f"{command} --resume"))
    assert [result.status for result in tries] == [1] * 5 + [0]
    assert tries[-1].json()["accuracy"] == unbroken["accuracy"]
    assert weights("resumed").tobytes() == weights("unbroken").tobytes()
    for options, message in {"": "Add --resume", "--resume -C 2": "--C is 2 here and 1 there"}.items():
        assert message in cli(f"{command} {options}").err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("rows.csv --stream --model kernel-svm", "cannot go with --stream"),
        ("rows.csv --stream --cv", "--cv cannot go with"),
        ("rows.csv --stream -C inf", "finite --C"),
        ("rows.csv --checkpoint c --solver dual", "Use adagrad"),
        ("rows.csv --stream --l1-ratio 1", "--l1-ratio cannot go with"),
        ("rows.csv --resume", "needs the --checkpoint"),
        ("rows.csv --epochs 2", "is for --stream"),
        ("rows.csv --checkpoint m --out m", "both write to"),
        ("rows.csv --stream --target nothing", "has no column 'nothing'"),
        (". --stream", "is a folder"),
    ],
)
def test_what_cannot_be_streamed_is_refused(cli, table, options, message):
    result = cli(f"train --target kind {options}")
    assert result.status
    assert message in " ".join(result.err.split())


def test_a_parquet_folder_streams_until_one_of_its_files_changes(cli):
    frame = pd.DataFrame(dict(zip("aby", hard_table("rare class"), strict=True))).assign(year=np.arange(ROWS) % 2)
    frame.to_parquet("rows", partition_cols=["year"])
    command = "train rows --target y --stream --json"
    assert (cli(command).json()["train_rows"], "Using the shards" in cli(command).err) == (ROWS, True)
    frame.to_parquet("rows", partition_cols=["year"])
    assert cli(command).json()["train_rows"] == 2 * ROWS


def test_a_fixed_budget_says_how_far_off_it_ended(cli, table):
    short, long = (cli(f"{QUICK} --epochs {epochs} --holdout 0 --json") for epochs in (2, 30))
    assert (short.json()["passes"], short.json()["converged"], long.json()["converged"]) == (2, False, True)
    assert "The fit ended after 2 passes, with its objective" in short.err
    assert "converged" not in short.err


def test_the_smallest_budget_still_takes_a_step(cli, table):
    record = cli(f"{QUICK} --epochs 1 --json").json()
    assert record["accuracy"] > record["baseline"]["accuracy"] + 0.1


@pytest.mark.parametrize(("options", "expected"), [("", [True, False]), ("--holdout 0", [False])])
def test_only_a_fit_that_is_not_saved_may_leave_its_weights_unsettled(cli, table, monkeypatch, options, expected):
    found, prepare = [], fitting.prepare

    def noted_prepare(objective, rows, settings, start):
        found.append(settings.scores_only)
        return prepare(objective, rows, settings, start)

    monkeypatch.setattr(fitting, "prepare", noted_prepare)
    cli(f"{QUICK} {options} --out m")
    assert found == expected


def test_a_gradient_solver_streams(cli, table):
    records = [
        cli(f"{QUICK} --epochs 20 --holdout 0 --test rows.csv --json {own}").json() for own in ("", "--solver sgdm")
    ]
    assert records[1]["accuracy"] == pytest.approx(records[0]["accuracy"], abs=0.01)


def test_a_file_too_large_for_the_memory_streams_unasked(cli, table, monkeypatch):
    command = "train rows.csv --target kind --out m"
    assert "Converting" not in cli(command).err
    monkeypatch.setattr(streaming, "memory_left", lambda: streaming.RESERVE + 200_000)
    result = cli(f"{command} --model naive-bayes")
    assert "--model naive-bayes cannot go with streaming, and rows.csv is too large" in result.err
    assert not Path("cache").exists()
    assert "so it is streamed" in cli(f"{command} --json").json()["notes"][0]
    assert torchgd.load("m").training["stream"]


def test_a_libsvm_file_does_not_fit_in_a_few_times_its_size(cli, monkeypatch):
    X = np.random.default_rng(0).random((ROWS, 100)).round(2)
    dump_svmlight_file(X * (X > 0.9), X[:, 0] > 0.5, "rows.svm")
    for times, streamed in ((4, True), (20, False)):
        left = streaming.RESERVE + times * Path("rows.svm").stat().st_size
        monkeypatch.setattr(streaming, "memory_left", lambda left=left: left)
        assert ("so it is streamed" in cli("train rows.svm --holdout 0").err) == streamed


def test_running_out_of_memory_after_all_streams_too(cli, table, monkeypatch):
    def no_room(*arguments):
        raise MemoryError

    monkeypatch.setattr("torchgd.tables.train.sources.read_table", no_room)
    assert "so it is streamed" in cli("train rows.csv --target kind --json").json()["notes"][0]


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("line", "file"), [("0::/a/b", "a/memory.max"), ("4:memory:/elsewhere", "memory/memory.limit_in_bytes")]
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, file):
    for name, text in {
        "cgroup": f"1:cpu:/\n{line}\n",
        "status": "VmRSS: 1 kB",
        "a/b/memory.max": "max",
        file: "5024",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "PROC", tmp_path)
    monkeypatch.setattr("torchgd.runtime.cgroups.MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr("torchgd.runtime.cgroups.MOUNT", tmp_path)
    assert limits.memory_left() == 4000


@pytest.mark.parametrize(
    ("name", "words"),
    [("table", "rows.csv --target price"), ("libsvm", "rows.svm --holdout 0")],
    ids=["table", "libsvm"],
)
def test_a_checkpoint_of_version_1_goes_on_from_its_weights(cli, name, words):
    shutil.copytree(Path(__file__).with_name("version-1"), ".", dirs_exist_ok=True)
    command = f"train {words} --checkpoint {name}.checkpoint --resume --out m"
    assert "checkpoint of another fit" in cli(f"{command} {'-C 3' if name == 'libsvm' else '--target size'}").err
    # A single pass only measures the weights that the fit starts from.
    assert cli(f"{command} --epochs 1").status == 0
    np.testing.assert_allclose(weights("m"), weights(f"{name}.safetensors"), rtol=0.05, atol=0.3)


def test_a_checkpoint_of_version_1_keeps_its_curly_punctuation(cli):
    shutil.copytree(Path(__file__).with_name("version-1"), ".", dirs_exist_ok=True)
    command = "train curly.csv --target y --holdout 0 --epochs 1 --resume --out m --json --checkpoint"
    shutil.copy("curly.checkpoint", "copy")
    for _ in range(2):  # the second time, the checkpoint is a new one
        cli(f"{command} curly.checkpoint").json()
        np.testing.assert_allclose(weights("m"), weights("curly.safetensors"), atol=0.05)
    assert "copy is for other features" in cli(f"{command} copy --ignore shop").json()["notes"][0]


def test_a_stored_checkpoint_of_version_2_resumes(cli):
    for name in ("indexed.txt", "streamed.checkpoint"):
        shutil.copy(Path(__file__).parents[1] / "tables/model/version-2" / name, name)
    command = "train indexed.txt --model logistic --holdout 0 --json"
    stored = storage.read("streamed.checkpoint", "checkpoint")["watcher"]["history"]
    assert cli(f"{command} --checkpoint streamed.checkpoint --resume --out resumed").json()["converged"]
    assert storage.read("streamed.checkpoint", "checkpoint")["watcher"]["history"]["seconds"][:2] == stored["seconds"]
    cli(f"{command} --out unbroken")
    np.testing.assert_allclose(weights("resumed"), weights("unbroken"), atol=1e-5)


def test_two_ranks_share_one_conversion_and_print_once(cli, table, torchrun):
    alone = cli(f"{QUICK} --out alone --json").json()
    launch = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    words = f"{launch} --local-addr 127.0.0.1 -m torchgd {QUICK.replace('--stream', '--cache shared')} --out m --json"
    result = torchrun(*words.split())
    record = json.loads(result.out)
    assert (record["test_rows"], result.err.count("Saved m"), len(list(Path("runs").iterdir()))) == (600, 1, 2)
    scores = [cli(f"evaluate {name} rows.csv --json").json()["accuracy"] for name in ("m", "alone")]
    assert scores[0] == pytest.approx(scores[1], abs=0.01)
    assert record["columns"] == alone["columns"]
