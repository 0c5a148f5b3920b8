"""Builds that are resumed, killed, cancelled, or spread over other processes."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import SimpleITK as sitk
from distributed import LocalCluster

import shapemc
from beans import bean_image, write_beans
from shapemc.cases.build_folder import locked_output
from shapemc.cli.main import main

QUICK_OPTIONS = {"points": 200, "method": "pca"}
QUICK_FLAGS = ["--points", "200", "--method", "pca"]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_beans(tmp_path_factory.mktemp("beans"), 4)


@pytest.fixture(scope="module")
def finished(paths, tmp_path_factory):
    return shapemc.build(paths, tmp_path_factory.mktemp("finished"), **QUICK_OPTIONS).folder


def model_bytes(folder):
    return (folder / "model.shapemc").read_bytes()


def cache_write_times(folder):
    """Return the time at which each file of the cache was last written, by its name."""
    return {path.name: path.stat().st_mtime_ns for path in (folder / ".shapemc-work").glob("*.zip")}


def test_a_moved_build_redoes_only_what_has_changed(paths, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "moved")
    before = cache_write_times(folder)
    shapemc.build(paths, folder, points=200, method="pimc")
    assert cache_write_times(folder) == before
    shapemc.build([*paths, bean_image(9)], folder, **QUICK_OPTIONS)
    rewritten = [name for name, _ in cache_write_times(folder).items() - before.items()]
    assert sum(name.startswith("surfaces") for name in rewritten) == 1


def test_a_changed_file_is_read_again(tmp_path):
    first, second = write_beans(tmp_path / "in", 2, ".mhd")
    before = shapemc.build([first, second], tmp_path, **QUICK_OPTIONS).cohort.shapes
    sitk.WriteImage(bean_image(1), second)  # uncompressed, so that the header no longer depends on the voxels
    shapemc.build([first, second], tmp_path, **QUICK_OPTIONS)
    second.with_suffix(".raw").write_bytes(sitk.GetArrayFromImage(bean_image(6)).tobytes())
    after = shapemc.build([first, second], tmp_path, **QUICK_OPTIONS).cohort.shapes
    assert np.abs(after[1].mean(axis=0) - before[1].mean(axis=0)).max() > 1


def test_damaged_files_in_the_cache_are_computed_again(paths, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "damaged")
    for path in sorted((folder / ".shapemc-work").glob("*.zip"))[::2]:
        path.write_bytes(path.read_bytes()[:300])
    shapemc.build(paths, folder, **QUICK_OPTIONS)
    assert model_bytes(folder) == model_bytes(finished)


def test_a_build_killed_at_random_moments_resumes_to_the_same_model(paths, finished, tmp_path):
    """Each build is killed once its cache holds a random number of files. benchmarks/long_runs.py tries more often."""
    file_counts = np.random.default_rng(0).choice(np.arange(1, 18), 3, replace=False)
    for attempt, file_count in enumerate(file_counts):
        folder = tmp_path / str(attempt)
        process = subprocess.Popen([sys.executable, "-m", "shapemc", "build", *paths, "-o", folder, *QUICK_FLAGS])
        while len(list(folder.glob(".shapemc-work/*.zip"))) < file_count and process.poll() is None:
            time.sleep(0.002)
        process.kill()
        process.wait()
        shapemc.build(paths, folder, **QUICK_OPTIONS)
        assert model_bytes(folder) == model_bytes(finished)
        assert not list(folder.rglob(".draft*"))


def test_a_cancelled_build_leaves_no_result(paths, tmp_path):
    def cancel(stage, done, total):
        if stage == "Writing" and done == 2:
            raise shapemc.Cancelled

    with pytest.raises(shapemc.Cancelled):
        shapemc.build(paths, tmp_path, progress=cancel, **QUICK_OPTIONS)
    assert [path.name for path in tmp_path.iterdir()] == [".shapemc-work"]


def test_two_builds_cannot_share_a_folder(paths, tmp_path):
    command = [sys.executable, "-m", "shapemc", "build", *paths, "-o", tmp_path]
    with locked_output(tmp_path):
        second_build = subprocess.run(command, capture_output=True, text=True)
    assert second_build.returncode == 2
    assert "Another build" in second_build.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="limits file sizes as Linux does")
def test_a_full_disk_is_a_clear_error_and_earlier_results_stay(paths, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "full")
    limit_file_size = "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000)); "
    command = [sys.executable, "-Bc", limit_file_size + "runpy.run_module('shapemc', run_name='__main__')"]
    run = subprocess.run([*command, "build", *paths, "-o", folder, "--points", "200"], capture_output=True, text=True)
    assert run.returncode == 1
    assert "Traceback" not in run.stderr
    assert "the disk seems to be full" in run.stderr
    assert model_bytes(folder) == model_bytes(finished)


def test_a_crashed_worker_is_a_clear_error(paths, tmp_path):
    def crash(stage, done, total):
        if done == 1:
            for child in multiprocessing.active_children():
                child.kill()

    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        pytest.raises(OSError, match="worker died"),
    ):
        shapemc.build(paths, tmp_path, executor=pool, progress=crash, **QUICK_OPTIONS)


def test_a_cluster_that_loses_a_worker_gives_the_same_model(paths, finished, tmp_path):
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster:
        workers_to_kill = [cluster.workers[0].pid]

        def kill_one(stage, done, total):
            if stage == "Registering" and done and workers_to_kill:
                os.kill(workers_to_kill.pop(), signal.SIGTERM)

        shapemc.build(paths, tmp_path / "a", executor=cluster.scheduler_address, progress=kill_one, **QUICK_OPTIONS)
        assert not workers_to_kill
        command = ["build", *map(str, paths), "-o", str(tmp_path / "b"), "--scheduler", cluster.scheduler_address]
        assert main([*command, *QUICK_FLAGS]) == 0
    assert model_bytes(tmp_path / "a") == model_bytes(tmp_path / "b") == model_bytes(finished)
