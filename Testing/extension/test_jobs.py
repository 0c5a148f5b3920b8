"""Every worker here runs behind a launcher, on the bundled libraries alone, with the package not importable."""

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
from ShapeMCLib.jobs.workspace import Workspace
from slicer_host import specimens


def workers(folder):
    """The processes whose command line names the folder."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [int(path.parent.name)] * (str(folder).encode() in path.read_bytes())
    return found


def finished(host, job):
    host.run_until(job.poll)
    return job.result()


@pytest.fixture
def building(host, user):
    """The workspace of a long build that has reported progress."""
    for seed in range(3):
        specimens.label_volume(seed)
    user.logic.settings.structure, user.logic.settings.points = "The only segment", 100_000
    user.press("Add all")
    user.press("Build model", wait=False)
    host.run_until(lambda: user.panel.status.stage.text.startswith(("Reading", "Checking", "Sampling", "Averaging")))
    assert len(workers(user.logic.jobs.folder)) == 2  # the launcher and its child
    return user.logic.jobs.folder


@pytest.mark.parametrize("name", ["shapemc", "ShapeMCLib", "nibabel", "pyvista", "matplotlib", "tqdm", "slicer"])
def test_the_launcher_sees_only_what_slicer_bundles(name, tmp_path):
    probe = f"import sys, importlib.util as u; sys.exit(bool(u.find_spec({name!r})) or not u.find_spec('scipy'))"
    assert subprocess.run([shutil.which("PythonSlicer"), "-c", probe], cwd=tmp_path).returncode == 0


def test_cancel_ends_the_worker_and_removes_the_copies_of_the_cases(host, user, building):
    assert not user.button("Build model").isEnabled()
    busy = set(workers(building))
    user.press("Cancel")
    host.run_until(lambda: not busy & set(workers(building)), 5)
    assert user.message == "Cancelled." and user.panel.model is None
    assert not list(building.glob("job-*")) and user.button("Build model").isEnabled()


def test_closing_the_scene_ends_the_worker_and_leaves_no_files(host, user, building):
    host.close_scene()
    user.wait()
    host.run_until(lambda: not workers(building), 5)
    assert not building.exists() and not user.rows and not user.message


def test_deleting_a_case_ends_the_worker(host, user, building):
    host.scene.RemoveNode(host.scene.GetFirstNodeByName("Body 1"))
    user.wait()
    host.run_until(lambda: not workers(building), 5)
    assert user.message == "Stopped, because Body 1 was deleted."


def test_a_killed_launcher_is_reported_and_its_child_ends(host, user, building):
    (job,) = user.panel._jobs
    job.worker.process.kill()
    user.wait()
    host.run_until(lambda: not workers(building), 5)
    assert "stopped unexpectedly" in user.message


CRASH = """
import os, time
from ShapeMCLib.jobs.runner import JobRunner
from functools import partial
from ShapeMCLib.jobs.calls import sample_scans
from ShapeMCLib.jobs.task import Task

runner = JobRunner()
job = runner.start(Task("", partial(sample_scans, {str(seed): seed for seed in range(500)}), print))
while not job.poll() and not job.progress[2]:
    time.sleep(0.02)
print(runner.folder, job.is_finished, flush=True)
os._exit(0)
"""


def test_a_worker_ends_and_cleans_up_when_slicer_dies(host):
    folder, over = subprocess.run([sys.executable, "-c", CRASH], capture_output=True, text=True).stdout.split()
    assert over == "False"
    host.run_until(lambda: not workers(folder), 5)
    assert not Path(folder).exists()


def test_a_new_workspace_removes_abandoned_ones_and_spares_live_ones():
    live = Workspace()
    script = "import os, ShapeMCLib.jobs.workspace as w; w = w.Workspace(); print(w.folder, flush=True); os._exit(0)"
    dead = Path(subprocess.check_output([sys.executable, "-c", script], text=True).strip())
    Workspace().close()
    assert live.folder.exists() and not dead.exists()
    assert live.folder.stat().st_mode & 0o077 == 0


def test_a_worker_waits_while_the_module_is_open_and_serves_one_job_after_another(host, user):
    host.run_until(lambda: workers(user.logic.jobs.folder), 5)
    first, second = (finished(host, user.logic.jobs.start(Task("", os.getpid, int))) for _ in range(2))
    assert first == second and first in workers(user.logic.jobs.folder)
    assert {path.name for path in user.logic.jobs.folder.rglob("*") if path.is_file()}.isdisjoint({"request", "reply"})
    user.widget.exit()
    host.run_until(lambda: not workers(user.logic.jobs.folder), 5)


def test_jobs_run_in_a_temporary_folder_that_is_not_ascii_or_was_swept_away(host, logic, tmp_path, monkeypatch):
    (folder := tmp_path / "Zoë 肺 100%").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    shutil.rmtree(logic.jobs.folder)
    task = Task("Cutting", partial(shapemc.partition, specimens.surface(1), 4), set)
    assert finished(host, logic.jobs.start(task)) == {0, 1, 2, 3} and logic.jobs.folder.parent == folder


def test_any_library_call_runs_as_a_task_and_a_fault_names_its_node(logic):
    surface = specimens.surface(1)
    assert logic.jobs.run(Task("Cutting", partial(shapemc.partition, surface, 4), set)) == {0, 1, 2, 3}
    with pytest.raises(shapemc.InputError, match=r"^Surface 1: Cannot make 0 parts"):
        logic.jobs.run(Task("Cutting", partial(shapemc.partition, surface, 0), set))
