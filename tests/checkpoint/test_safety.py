"""Nothing is lost: refusals, real kills, real write failures, and workers that die."""

import itertools
import multiprocessing
import os
import re
import resource
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import distributed
import numpy as np
import pytest
import safetensors.numpy

import nmsparse as nm
from nmsparse.checkpoint import check_checkpoint, prune_checkpoint
from nmsparse.cli import main
from nmsparse.pruning.pruner import Pruner
from tests.tiny_models import contents, save_sharded, save_tensors, weights

pytestmark = pytest.mark.filterwarnings(r"ignore:.*fork\(\)")


@pytest.fixture
def source(tmp_path):
    return save_sharded(tmp_path / "in")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def expected(source, tmp_path):
    prune_checkpoint(source, tmp_path / "expected", 2, 4)
    return contents(tmp_path / "expected")


def prune(source, out, *flags):
    return main(["prune", str(source), str(out), "--pattern", "2:4", *flags])


def run_in_a_child(sabotage, command):
    """The exit status of the command in a process of its own, which first calls `sabotage`."""
    child = multiprocessing.get_context("fork").Process(target=lambda: (sabotage(), sys.exit(command())))
    child.start()
    child.join()
    return child.exitcode


def prune_in_a_child(sabotage, *arguments):
    return run_in_a_child(sabotage, lambda: prune(*arguments))


def signal_at(step, signal_number, events=("os.rename", "os.remove", "os.rmdir")):
    """Have the process signal itself just before its `step`-th change to the file system."""
    steps = itertools.count()

    def hook(event, _):
        if event in events and next(steps) == step:
            os.kill(os.getpid(), signal_number)

    def sabotage():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit "ignore"
        sys.addaudithook(hook)

    return sabotage


def inodes(paths):
    return {path.stat().st_ino: path.stat().st_mtime_ns for path in paths}


@pytest.mark.parametrize("force", [False, True])
def test_a_kill_at_any_step_is_finished_by_the_same_command(source, tmp_path, expected, force):
    original, flags = contents(source), ["--force"] * force
    for step in itertools.count():
        out = tmp_path / f"out{step}"
        if force:
            out.mkdir()
            save_tensors(out / "model.safetensors", {"old": weights(4, 4)})
        if (status := prune_in_a_child(signal_at(step, signal.SIGKILL), source, out, *flags)) == 0:
            break
        assert status == -signal.SIGKILL
        if (out / "config.json").exists():  # it looks like a model, so it must be all of the right one
            assert {name: (out / name).read_bytes() for name in original} == {
                n: expected[n] for n in original
            }
        assert prune(source, out, *flags) == 0
        assert contents(out) == expected
    assert step > 20
    assert contents(source) == original


@pytest.mark.parametrize(
    ("sabotage", "status", "message"),
    [
        (signal_at(5, signal.SIGKILL, ["os.rename"]), -signal.SIGKILL, ""),
        (signal_at(5, signal.SIGINT, ["os.rename"]), 130, "the same command will finish it"),
        # The shards have 8, 16 and 24 kB, so that the third write really fails, as on a full disk.
        (
            lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
            1,
            "File too large; .* will finish it",
        ),
    ],
    ids=["kill", "ctrl-c", "failed write"],
)
def test_completed_shards_are_kept(source, out, expected, capfd, sabotage, status, message):
    assert prune_in_a_child(sabotage, source, out) == status
    assert re.search(message, capfd.readouterr().err)
    assert [path.name for path in out.iterdir()] == ["nmsparse-unfinished"]
    with pytest.raises(ValueError, match="unfinished"):
        check_checkpoint(out, 2, 4)
    with pytest.raises(FileExistsError, match="unfinished job with other settings"):
        prune_checkpoint(source, out, 4, 8)
    completed = inodes(out.glob("*/*.shard"))
    assert prune(source, out) == 0
    assert contents(out) == expected
    assert inodes(sorted(out.glob("*.safetensors"))[:2]) == completed


def test_a_damaged_completed_shard_is_written_again(source, out, expected):
    prune_in_a_child(signal_at(5, signal.SIGKILL, ["os.rename"]), source, out)
    os.truncate(out / "nmsparse-unfinished/0.shard", 100)
    assert prune(source, out) == 0
    assert contents(out) == expected


def test_a_single_file_appears_only_when_whole(source, tmp_path):
    arguments = source / "model-0.safetensors", tmp_path / "one.safetensors"
    assert prune_in_a_child(signal_at(2, signal.SIGKILL, ["os.rename"]), *arguments) == -signal.SIGKILL
    assert not arguments[1].exists()
    assert prune(*arguments) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"in", "one.safetensors", "one.nmsparse.json"}
    with pytest.raises(FileExistsError, match="--force"):
        prune_checkpoint(*arguments, 1, 4)


def test_a_finished_job_is_verified_and_not_repeated(source, out):
    report = prune_checkpoint(source, out, 2, 4)
    files = inodes(out.iterdir())
    assert prune_checkpoint(source, out, 2, 4) == report
    assert inodes(out.iterdir()) == files
    (out / "model-1.safetensors").write_bytes((source / "model-1.safetensors").read_bytes())
    with pytest.raises(FileExistsError, match="has changed since it was written"):
        prune_checkpoint(source, out, 2, 4)


def test_a_changed_source_is_another_job(source, out):
    prune_checkpoint(source, out, 2, 4)
    os.utime(source / "model-1.safetensors", (0, 0))
    with pytest.raises(FileExistsError, match="another source"):
        prune_checkpoint(source, out, 2, 4)


def flip_last_byte(path):
    """Keeps the file's size and its modification time."""
    stat, content = path.stat(), bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors.index.json", "model-2.safetensors", "1_Pooling/config.json"]
)
def test_any_changed_byte_of_a_finished_job_is_noticed(source, out, name):
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text("{}")
    prune_checkpoint(source, out, 2, 4)
    flip_last_byte(out / name)
    with pytest.raises(FileExistsError, match=f"has changed since it was written .*{name}"):
        prune_checkpoint(source, out, 2, 4)


def test_a_completed_shard_that_was_zeroed_is_written_again(source, out, expected):
    prune_in_a_child(signal_at(5, signal.SIGKILL, ["os.rename"]), source, out)
    staged = out / "nmsparse-unfinished/0.shard"
    staged.write_bytes(staged.read_bytes()[:-100] + bytes(100))
    assert prune(source, out) == 0
    assert contents(out) == expected


@pytest.mark.parametrize("is_interrupted", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        lambda source: (source / "config.json").write_text('{"a": 1}'),
        lambda source: (source / "tokenizer.json").write_text("{}"),
        lambda source: (source / "config.json").unlink(),
        lambda source: swap_in_other_weights(source / "model-0.safetensors"),
    ],
    ids=["edited", "added", "removed", "other weights with the same time"],
)
def test_a_job_depends_on_every_file_that_it_reads_or_copies(source, out, is_interrupted, edit):
    if is_interrupted:
        prune_in_a_child(signal_at(5, signal.SIGKILL, ["os.rename"]), source, out)
    else:
        prune_checkpoint(source, out, 2, 4)
    edit(source)
    with pytest.raises(FileExistsError, match="another source"):
        prune_checkpoint(source, out, 2, 4)


def swap_in_other_weights(path):
    stat = path.stat()
    save_tensors(path, {name: -w for name, w in safetensors.numpy.load_file(path).items()})
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("name", ["model-0.safetensors", "model-2.safetensors", "config.json"])
@pytest.mark.parametrize("at", [3, 6])
def test_a_source_that_changes_during_a_run_is_never_published(source, out, expected, name, at):
    with pytest.raises(ValueError, match=f"{name} changed while the job was reading"):
        prune_checkpoint(
            source, out, 2, 4, on_step=lambda _, done, __: done == at and flip_last_byte(source / name)
        )
    assert [path.name for path in out.iterdir()] == ["nmsparse-unfinished"]
    flip_last_byte(source / name)  # as it was, so nothing that was made from the other may be kept
    prune_checkpoint(source, out, 2, 4)
    assert contents(out) == expected


def test_a_destination_that_holds_no_work_is_free_for_another_job(source, out):
    assert prune_in_a_child(signal_at(1, signal.SIGKILL, ["os.rename"]), source, out) == -signal.SIGKILL
    assert (out / "nmsparse-unfinished/job.json").exists()
    assert prune_checkpoint(source, out, 4, 8)["settings"]["m"] == 8


@pytest.mark.parametrize("command", ["prune --pattern 2:4 --packed", "pack", "unpack"])
def test_a_kill_at_any_step_of_packing_or_unpacking_loses_nothing(tmp_path, command):
    verb, *flags = command.split()
    source = save_sharded(tmp_path / "in", 2)
    if verb != "prune":
        prune_checkpoint(source, source := tmp_path / "pruned", 2, 4, packed=verb == "unpack")
    assert main([verb, str(source), str(tmp_path / "expected"), *flags]) == 0
    expected = contents(tmp_path / "expected")
    for step in itertools.count():
        out = tmp_path / f"out{step}"
        line = [verb, str(source), str(out), *flags]
        if run_in_a_child(signal_at(step, signal.SIGKILL, ["os.rename"]), lambda line=line: main(line)) == 0:
            break
        if (out / "config.json").exists():
            assert (
                contents(out).items() >= {k: v for k, v in expected.items() if k != "nmsparse.json"}.items()
            )
        assert main(line) == 0
        assert contents(out) == expected
    assert step > 10


def test_force_replaces_the_model_and_nothing_else(source, out, expected):
    out.mkdir()
    for name in ("thesis.txt", "other.safetensors", "config.json", "model.safetensors"):
        (out / name).write_text("mine")
    before = contents(out)
    with pytest.raises(FileExistsError, match="--force"):
        prune_checkpoint(source, out, 2, 4)
    assert contents(out) == before
    prune_checkpoint(source, out, 2, 4, force=True)
    assert contents(out) == expected | {"thesis.txt": b"mine", "other.safetensors": b"mine"}


def test_force_does_not_replace_a_folder_or_leave_a_mark(source, out):
    (out / "config.json").mkdir(parents=True)
    with pytest.raises(FileExistsError, match="is a folder"):
        prune_checkpoint(source, out, 2, 4, force=True)
    assert list(out.iterdir()) == [out / "config.json"]


def test_bad_weights_leave_the_destination_as_it_was(source, out, tmp_path):
    broken = save_tensors(tmp_path / "nan.safetensors", {"up.weight": np.full((4, 4), np.nan)})
    with pytest.raises(ValueError, match=r"up\.weight\[0, 0\] is nan"):
        prune_checkpoint(broken, out, 2, 4)
    assert not out.exists()
    prune_checkpoint(source, out, 2, 4)
    before = contents(out)
    with pytest.raises(ValueError, match=r"up\.weight"):
        prune_checkpoint(broken, out, 2, 4, force=True)
    assert contents(out) == before


@pytest.mark.parametrize(
    ("source_name", "out_name"),
    [
        ("in", "in"),
        ("in", "in/pruned"),
        ("in", "."),
        ("in", "link"),
        ("links", "in"),
        ("in/model-0.safetensors", "in"),
        ("links/model-0.safetensors", "links/model-0.safetensors"),
        ("links/model-0.safetensors", "link/model-0.safetensors"),
    ],
)
def test_even_force_never_writes_the_source(source, tmp_path, source_name, out_name):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/model-0.safetensors").symlink_to(source / "model-0.safetensors")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="overlaps the source"):
        prune_checkpoint(tmp_path / source_name, tmp_path / out_name, 2, 4, force=True)
    assert contents(tmp_path) == before


def test_links_in_the_destination_are_not_written_through(source, out, tmp_path, expected):
    out.mkdir()
    (tmp_path / "elsewhere").write_text("mine")
    (out / "config.json").symlink_to(tmp_path / "elsewhere")
    prune_checkpoint(source, out, 2, 4, force=True)
    assert contents(out) == expected
    assert (tmp_path / "elsewhere").read_text() == "mine"


def test_two_runs_cannot_share_a_destination(source, out, expected, capsys):
    statuses = []
    prune_checkpoint(source, out, 2, 4, on_step=lambda *_: statuses.append(prune(source, out, "--force")))
    assert statuses == [1] * 6
    assert "another process is writing" in capsys.readouterr().err
    assert contents(out) == expected


@pytest.mark.parametrize("axis", [-1, -2])
def test_a_mask_that_holds_one_way_only_is_caught_in_the_saved_file(source, out, monkeypatch, axis):
    monkeypatch.setattr(Pruner, "mask_of", lambda *_: lambda w, **options: nm.nm_mask(w, 2, 4, axis=axis))
    with pytest.raises(ValueError, match="is not transposable 2:4"):
        prune_checkpoint(source, out, 2, 4)
    assert not out.exists()


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, ProcessPoolExecutor])
def test_any_executor_gives_the_same_files(source, out, expected, pool):
    progress = []
    with pool(2) as executor:
        prune_checkpoint(
            source, out, 2, 4, executor=executor, on_step=lambda _, *counts: progress.append(counts)
        )
    assert contents(out) == expected
    assert progress == [(done, 6) for done in range(1, 7)]


def test_a_dask_cluster_outlives_a_killed_worker(source, out, expected, tmp_path):
    victim = tmp_path / "victim"

    def die_in_the_first_job_to_finish_writing(marker=str(victim)):
        import contextlib
        import os
        import sys

        def hook(event, arguments):
            if event == "os.rename" and str(arguments[1]).endswith(".shard"):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(marker)
                    os.kill(os.getpid(), 9)

        sys.addaudithook(hook)

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(**options, local_directory=tmp_path) as cluster,
        cluster.get_client() as client,
    ):
        client.run(die_in_the_first_job_to_finish_writing)
        assert prune(source, out, "--scheduler", cluster.scheduler_address) == 0
    assert victim.exists()
    assert contents(out) == expected
