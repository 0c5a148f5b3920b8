"""What the report says and shows about cases and evaluations, without a browser."""

import re
from base64 import b64decode
from html import unescape
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

import shapemc
from beans import bean
from populations import blobs
from shapemc.analysis.evaluation import Evaluation, Score
from shapemc.imaging.phantom import chest_phantom
from shapemc.report.case_notes import cause_without_folders
from shapemc.report.case_section import shared_prefix
from shapemc.report.case_view import (
    MAX_SLICE_BYTES,
    SEGMENTATION_COLOUR,
    SUSPECT_COLOUR,
    UNSEEN_COLOUR,
    CaseView,
    Slices,
)
from shapemc.report.display_geometry import MAX_DISPLAY_POINTS
from shapemc.report.evaluation_section import verdict
from shapemc.report.page import write_report


def articles(folder):
    """Return the text and any RGB slices of each case of a build's report, by its name."""
    page = (folder / "report.html").read_text(encoding="utf-8")
    found = {}
    for article in re.findall(r"<article .*?</article>", page):
        jpeg = re.search(r'base64,(.*?)"', article)
        slices = jpeg and np.asarray(Image.open(BytesIO(b64decode(jpeg[1])))).astype(int)
        text = unescape(re.sub(r"<.*?>", "", article))
        found[text.split()[0]] = text, slices
    return found


def has_colour(picture, colour):
    return np.count_nonzero(np.abs(picture - colour).max(axis=2) < 40) > 20


def test_slices_show_the_cut_off_part_and_an_anonymous_build_keeps_no_part_of_a_ct(tmp_path):
    scans = {f"Meier_{seed}": chest_phantom(seed, spacing=4).ct for seed in range(3)}
    scans["Meier_0"] = scans["Meier_0"][:, :, scans["Meier_0"].GetDepth() * 2 // 5 :]
    scans["Meier_1"].SetMetaData("0010|0010", "Meier^Anna")
    first_report = None
    for _ in range(2):  # The second build takes the slices from the cache.
        shapemc.build(scans, tmp_path, points=300, method="pca")
        first_report = first_report or (tmp_path / "report.html").read_bytes()
    assert (tmp_path / "report.html").read_bytes() == first_report
    assert b"Anna" not in first_report

    (cut_text, cut_slices), *whole_cases = (article for _, article in sorted(articles(tmp_path).items()))
    assert "inferior part of the right lung" in cut_text
    assert has_colour(cut_slices, UNSEEN_COLOUR)
    for _, slices in whole_cases:
        assert has_colour(slices, (195, 195, 195))  # soft tissue
        assert not has_colour(slices, UNSEEN_COLOUR)

    def kinds_in_work_folder():
        return {path.name.split("-")[0] for path in (tmp_path / ".shapemc-work").rglob("*.zip")}

    assert {"ct", "tissues", "slices"} <= kinds_in_work_folder()
    shapemc.build(scans, tmp_path, points=300, anonymize=True, method="pca")
    assert b"Meier" not in (tmp_path / "report.html").read_bytes()
    assert [slices for _, slices in articles(tmp_path).values()] == [None] * 3
    assert not {"ct", "tissues", "slices"} & kinds_in_work_folder()

    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "report.html").write_bytes(first_report.replace(b"Meier", b"case"))
    with pytest.raises(shapemc.InputError, match="shows its CT"):
        shapemc.build(scans, tmp_path, points=300, anonymize=True, method="pca")


def test_a_poorly_fitted_mesh_gets_outlines_through_its_worst_place(tmp_path):
    meshes = {f"bean_{seed}": bean(seed, 3) for seed in range(4)}
    points = meshes["bean_0"].points.copy()
    points[::3] += 0.5 * points.std(axis=0).mean() * meshes["bean_0"].point_normals[::3]
    meshes["bean_0"] = meshes["bean_0"].with_points(points)
    shapemc.build(meshes, tmp_path, points=200, method="pca")
    text, slices = articles(tmp_path)["bean_0"]
    assert "Poor fit. The landmarks do not follow" in text
    assert has_colour(slices, SEGMENTATION_COLOUR)
    assert articles(tmp_path)["bean_1"][1] is None


def test_a_real_tumour_is_shown_with_its_amount_and_side(data, tmp_path):
    names = ("lung1_002", "cip_ct64", "uiip_001", "slicer_ctchest4")
    built = shapemc.build([data / "chest_ct" / f"{name}.nrrd" for name in names], tmp_path, points=1000, method="pca")
    row = next(row for row in built.quality if row.case == "lung1_002")
    text, slices = articles(tmp_path)["lung1_002"]
    assert f"about {row.missing_tissue_ml:.3g} mL" in text
    assert re.search(r"missing tissue: \d+ mL in the [a-z ]*(posterior|inferior) part of the right lung", text)
    assert has_colour(slices, SUSPECT_COLOUR)


def test_a_report_of_100_cases_with_the_largest_shapes_and_slices_is_under_10_mb(tmp_path):
    shapes, faces = blobs(10, points=MAX_DISPLAY_POINTS)
    model = shapemc.learn(shapes, faces=faces, method="pca")
    model = shapemc.Model(model.mean, model.basis, model.variances, domain=model.domain, scores=np.eye(100, model.rank))
    slices = Slices(np.zeros(MAX_SLICE_BYTES, np.uint8), np.zeros(3), 300, has_ct=True)
    is_marked = shapes[0, :, 2] > np.quantile(shapes[0, :, 2], 0.9)
    views = [CaseView(f"patient_{number}", shapes[0], is_marked, is_marked, slices=slices) for number in range(100)]
    write_report(tmp_path / "report.html", model, views)
    assert 8e6 < (tmp_path / "report.html").stat().st_size < 10e6


@pytest.mark.parametrize(
    ("names", "prefix"),
    [
        (["1.3.6.1.4.1.14519.5.2.1.105", "1.3.6.1.4.1.14519.5.2.1.109"], "1.3.6.1.4.1.14519.5.2.1."),
        (["Thorax_study_2024_a", "Thorax_study_2024_b", "extra"], "Thorax_study_2024_"),
        (["ThoraxStudyPatient101", "ThoraxStudyPatient102"], "ThoraxStudyPatient"),
        (["case_01", "case_02"], ""),
        (["Thorax_study_2024_a"], ""),
    ],
)
def test_only_long_shared_prefixes_are_shortened(names, prefix):
    assert shared_prefix(names) == prefix


@pytest.mark.parametrize("folder", ["/data/Anna Meier/", "C:\\Users\\Anna Meier\\CT\\"])
def test_the_cause_of_skipping_loses_its_folders(folder):
    cause = f"Cannot open {folder}ct.raw: No such file. Copy it again."
    assert cause_without_folders(cause) == "Cannot open ct.raw: No such file. Copy it again."


@pytest.mark.parametrize(("pca_error", "is_clear"), [(4.2, False), (5.0, True)])
def test_the_best_method_is_that_of_the_largest_size_and_its_lead_is_judged(pca_error, is_clear):
    errors = {("pca", 3): 1.0, ("local", 3): 2.0, ("pca", 10): pca_error, ("local", 10): 4.0}
    scores = [Score(method, size, error, 0.2, 1 / error, 0.1, 1, 1, 1) for (method, size), error in errors.items()]
    text = verdict(Evaluation(tuple(scores), (), 13, 5, "mm"))
    assert "With 10 training cases, the best method is Local, with a completion error of 4.00 ± 0.20 mm" in text
    assert ("chance" not in text) == is_clear
