"""The time of a default evaluation, and the cost of report.html: its share of a build, its size, and a redraw.

Usage: python benchmarks/report.py [shares] [evaluations] [reports] [build]

The last needs chromium and chromedriver. It also writes report.png and report_case.png into the current folder.
"""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
from PIL import Image
from scipy.spatial import ConvexHull

import shapemc
from common import DATA, seconds
from shapemc.arrays import unit_vectors
from shapemc.report.page import write_report

# The synthetic shapes are ellipsoids of about a lung's size, with smooth random waves on them.
SEMI_AXES = (50, 70, 110)  # mm
WAVE_AMPLITUDE = 4  # mm
SYNTHETIC_CASES = 10

CT_NAMES = ("lung1_001", "lung1_002", "interobs_05", "radiogenomics_R01-001", "cip_ct64", "slicer_ctchest4")
CREDIT = (
    "Data: NSCLC-Radiomics (Aerts et al. 2014) and its Interobserver1 set (Wee et al.), CC BY-NC 3.0; NSCLC "
    "Radiogenomics (Bakr et al. 2018), CC BY 3.0; a test scan of the Chest Imaging Platform; 3D Slicer's CTChest."
)
REDRAWS = 20
PICTURE_WINDOW = {"width": 1180, "height": 3400, "deviceScaleFactor": 1, "mobile": False}

# The functions that do a build's work for its report, by their modules.
REPORT_FUNCTIONS = {
    "shapemc.cases.reader": "_ct_preview",
    "shapemc.workflows.build": "make_case_views",
    "shapemc.cases.build_folder": "write_report",
}


def time_evaluations() -> None:
    lungs = np.load(DATA / "benchmarks" / "lungs.npz")
    for case_count in (10, 36):
        evaluate = partial(shapemc.evaluate, lungs["samples"][:case_count], faces=lungs["faces"])
        cpu_start = time.process_time()
        wall_seconds = seconds(evaluate, repeats=1)
        cpu_seconds = time.process_time() - cpu_start
        print(f"evaluating {case_count} lungs: {wall_seconds:.1f} s, {cpu_seconds:.1f} s of CPU")


def print_shares() -> None:
    lungs = np.load(DATA / "benchmarks" / "lungs.npz")
    for method in ("local", "pca"):
        model = shapemc.learn(lungs["samples"][:10], faces=lungs["faces"], method=method)
        print(f"{method}, mode 1: {model.shares[0]:.0%} of the cohort's, {model.model_shares[0]:.0%} of the model's")


def synthetic_model(point_count: int, random: np.random.Generator) -> shapemc.Model:
    sphere = unit_vectors(random.normal(size=(point_count, 3)))
    wave_vectors = random.normal(0, 2, (SYNTHETIC_CASES, 3, 3))
    shapes = sphere * SEMI_AXES + WAVE_AMPLITUDE * np.sin(sphere @ wave_vectors)
    return shapemc.learn(shapes, faces=ConvexHull(sphere).simplices)


def time_reports() -> None:
    random = np.random.default_rng(0)
    for point_count in (2_000, 50_000):
        model = synthetic_model(point_count, random)
        with TemporaryDirectory() as folder:
            path = Path(folder, "report.html")
            wall_seconds = seconds(partial(write_report, path, model))
            kilobytes = path.stat().st_size / 1e3
        print(f"report of {point_count:,} points and {model.rank} modes: {wall_seconds:.3f} s, {kilobytes:.0f} kB")


def build_with_cost(inputs: list[Path], out: Path, **options: Any) -> None:
    """Build on one thread, and print the CPU time of the whole and of the work for the report."""
    report_times = []

    def timed(function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.process_time()
        result = function(*arguments)
        report_times.append(time.process_time() - start)
        return result

    with ExitStack() as stack:
        for module_name, name in REPORT_FUNCTIONS.items():
            module = import_module(module_name)
            stack.enter_context(patch.object(module, name, partial(timed, getattr(module, name))))
        start = time.process_time()
        shapemc.build(inputs, out, jobs=1, **options)
        total = time.process_time() - start
    kilobytes = (out / "report.html").stat().st_size / 1e3
    print(f"{out.name}: {total:.1f} s of CPU, {sum(report_times) / total:.1%} of it for a page of {kilobytes:.0f} kB")


def time_redraws(browser: Any) -> None:
    """Print the CPU time of the page's thread for one redraw."""

    def thread_seconds() -> float:
        metrics = browser.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
        return float(next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime"))

    browser.execute_cdp_cmd("Performance.enable", {})
    for zoom in (8, 3, 1):
        script = f"modelStage.camera.zoom = {zoom}; for (let i = 0; i < {REDRAWS}; i++) modelStage.draw();"
        browser.execute_script(script)  # The first run lets the browser compile the code.
        start = thread_seconds()
        browser.execute_script(script)
        print(f"a redraw at zoom {zoom}: {1e3 * (thread_seconds() - start) / REDRAWS:.0f} ms of CPU")


def save_pictures(browser: Any) -> None:
    """Write the page down to the end of the model, and its section on the cases, each with the data's credit."""
    script = """
        const sections = [...document.querySelectorAll("section")].slice(0, 2);
        sections.forEach((section) => addElement(section, "p", { className: "note", textContent: arguments[0] }));
        return sections.map((section) => section.getBoundingClientRect().bottom + 10);
    """
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", PICTURE_WINDOW)
    end_of_model, end_of_cases = browser.execute_script(script, CREDIT)
    browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
    page = Image.open(BytesIO(browser.get_screenshot_as_png()))
    page.crop((0, 0, page.width, end_of_model)).save("report.png", optimize=True)
    page.crop((0, end_of_model, page.width, end_of_cases)).save("report_case.png", optimize=True)


def time_builds() -> None:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "Testing"))
    with TemporaryDirectory() as folder:
        of_cts = Path(folder, "both lungs of six CTs")
        build_with_cost([DATA / "chest_ct" / f"{name}.nrrd" for name in CT_NAMES], of_cts, structure="lungs")
        build_with_cost([of_cts / "segmentations"], Path(folder, "their segmentations"), structure="lungs")
        with import_module("chromium").start_chromium() as browser:
            browser.get((of_cts / "report.html").as_uri())
            time_redraws(browser)
            save_pictures(browser)


if __name__ == "__main__":
    parts = {"shares": print_shares, "evaluations": time_evaluations, "reports": time_reports, "build": time_builds}
    for part in sys.argv[1:] or parts:
        parts[part]()
