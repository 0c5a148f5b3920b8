"""Background jobs: starting and ending worker processes, and removing their temporary files.

Each worker starts through the stand-in for `PythonSlicer`. So it sees only the libraries that Slicer bundles, and
must find the extension's packages by itself.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import shapemc
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.jobs.worker import REPLY_FILE, REQUEST_FILE
from ShapeMCLib.jobs.workspace import Workspace
from slicer_host.specimens import add_body_label_map, add_body_surface

PROCESS_TIMEOUT_SECONDS = 5

# Prints whether the module that is named by its first argument can be imported, and whether SciPy can.
FIND_MODULE_SCRIPT = """
import sys
from importlib.util import find_spec

print(find_spec(sys.argv[1]) is not None, find_spec("scipy") is not None)
"""

# Starts a long job, and exits without any cleaning up as soon as the job has reported progress.
CRASH_DURING_JOB_SCRIPT = """
import os
import time
from functools import partial

from ShapeMCLib.jobs.calls import sample_scans
from ShapeMCLib.jobs.runner import JobRunner
from ShapeMCLib.jobs.task import Task

runner = JobRunner()
seeds = {str(seed): seed for seed in range(500)}
job = runner.start(Task("", partial(sample_scans, seeds), print))
while not job.poll():
    stage, done, total = job.progress
    if total > 0:
        break
    time.sleep(0.02)
print(runner.folder, job.is_finished, flush=True)
os._exit(0)
"""

# Makes a workspace, and exits without closing it.
ABANDON_WORKSPACE_SCRIPT = """
import os

from ShapeMCLib.jobs.workspace import Workspace

workspace = Workspace()
print(workspace.folder, flush=True)
os._exit(0)
"""


def worker_ids(workspace_folder):
    """Return the IDs of the processes whose command line names the folder."""
    process_ids = set()
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):  # The process may have ended meanwhile.
            if str(workspace_folder).encode() in path.read_bytes():
                process_ids.add(int(path.parent.name))
    return process_ids


def wait_until_workers_end(host, workspace_folder):
    host.run_until(lambda: not worker_ids(workspace_folder), PROCESS_TIMEOUT_SECONDS)


def run_in_worker(host, logic, task):
    """Run the task as a background job, and return its result."""
    job = logic.jobs.start(task)
    host.run_until(job.poll)
    return job.result()


def partition_task(surface, part_count):
    """Return a task that gives the set of part numbers of a surface node."""
    return Task("Partitioning", partial(shapemc.partition, surface, part_count), set)


@pytest.fixture
def busy_workspace(host, user):
    """The workspace folder of a long build that is running and has reported progress."""
    for seed in range(3):
        add_body_label_map(seed)
    user.logic.settings.structure = "The only segment"
    user.logic.settings.points = 100_000
    user.press("Add all")
    user.press("Build model", wait=False)
    build_stages = ("Reading", "Checking", "Sampling", "Averaging")
    host.run_until(lambda: user.panel.status.stage.text.startswith(build_stages))
    assert len(worker_ids(user.logic.jobs.folder)) == 2  # the launcher and its child
    return user.logic.jobs.folder


@pytest.mark.parametrize("module", ["shapemc", "ShapeMCLib", "nibabel", "pyvista", "matplotlib", "tqdm", "slicer"])
def test_launcher_sees_only_the_libraries_that_slicer_bundles(module, tmp_path):
    script = tmp_path / "find_module.py"
    script.write_text(FIND_MODULE_SCRIPT)
    output = subprocess.check_output([shutil.which("PythonSlicer"), script.name, module], cwd=tmp_path, text=True)
    assert output.split() == ["False", "True"]


def test_cancel_ends_the_worker_and_removes_the_copies_of_the_cases(host, user, busy_workspace):
    assert not user.button("Build model").isEnabled()
    busy_ids = worker_ids(busy_workspace)
    user.press("Cancel")
    # The panel may start a new idle worker, so only the old processes must end.
    host.run_until(lambda: busy_ids.isdisjoint(worker_ids(busy_workspace)), PROCESS_TIMEOUT_SECONDS)
    assert user.message == "Cancelled."
    assert user.panel.model is None
    assert not list(busy_workspace.glob("job-*"))
    assert user.button("Build model").isEnabled()


def test_closing_the_scene_ends_the_worker_and_leaves_no_files(host, user, busy_workspace):
    host.close_scene()
    user.wait()
    wait_until_workers_end(host, busy_workspace)
    assert not busy_workspace.exists()
    assert not user.rows
    assert not user.message


def test_deleting_a_case_ends_the_worker(host, user, busy_workspace):
    host.scene.RemoveNode(host.scene.GetFirstNodeByName("Body 1"))
    user.wait()
    wait_until_workers_end(host, busy_workspace)
    assert user.message == "Stopped, because Body 1 was deleted."


def test_killed_launcher_is_reported_and_its_child_ends(host, user, busy_workspace):
    (job,) = user.panel.jobs
    job.worker.process.kill()
    user.wait()
    wait_until_workers_end(host, busy_workspace)
    assert "stopped unexpectedly" in user.message


def test_worker_ends_and_removes_the_workspace_when_slicer_crashes(host):
    crashed_process = subprocess.run([sys.executable, "-c", CRASH_DURING_JOB_SCRIPT], capture_output=True, text=True)
    folder, job_was_finished = crashed_process.stdout.split()
    assert job_was_finished == "False"
    wait_until_workers_end(host, folder)
    assert not Path(folder).exists()


def test_new_workspace_is_private_and_removes_only_abandoned_workspaces():
    live_workspace = Workspace()
    output = subprocess.check_output([sys.executable, "-c", ABANDON_WORKSPACE_SCRIPT], text=True)
    abandoned_folder = Path(output.strip())
    Workspace().close()
    assert live_workspace.folder.exists()
    assert not abandoned_folder.exists()
    assert live_workspace.folder.stat().st_mode & 0o077 == 0  # Neither the group nor others have any access.


def test_one_worker_waits_while_the_module_is_open_and_runs_successive_jobs(host, user):
    folder = user.logic.jobs.folder
    host.run_until(lambda: worker_ids(folder), PROCESS_TIMEOUT_SECONDS)
    first_id = run_in_worker(host, user.logic, Task("", os.getpid, int))
    second_id = run_in_worker(host, user.logic, Task("", os.getpid, int))
    assert first_id == second_id
    assert first_id in worker_ids(folder)

    # The arguments and the result of a finished job do not stay on the disk.
    file_names = {path.name for path in folder.rglob("*") if path.is_file()}
    assert file_names.isdisjoint({REQUEST_FILE, REPLY_FILE})

    user.widget.exit()
    wait_until_workers_end(host, folder)


def test_job_runs_after_the_workspace_was_deleted_and_in_a_folder_with_a_non_ascii_name(
    host, logic, tmp_path, monkeypatch
):
    temporary_folder = tmp_path / "Zoë 肺 100%"
    temporary_folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_folder))
    shutil.rmtree(logic.jobs.folder)
    assert run_in_worker(host, logic, partition_task(add_body_surface(1), 4)) == {0, 1, 2, 3}
    assert logic.jobs.folder.parent == temporary_folder


def test_library_call_runs_as_a_task_and_its_error_names_the_node(logic):
    surface = add_body_surface(1)
    assert logic.jobs.run(partition_task(surface, 4)) == {0, 1, 2, 3}
    with pytest.raises(shapemc.InputError, match=r"^Surface 1: Cannot make 0 parts"):
        logic.jobs.run(partition_task(surface, 0))
