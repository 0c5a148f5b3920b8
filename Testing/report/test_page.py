"""The report, in a real browser with no graphics card."""

import io
import os
import shutil
from base64 import b64decode
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.image import imread

import shapemc
from populations import blobs, wobbles
from shapemc.io.meshes import write_mesh
from shapemc.models.domain import Structure
from shapemc.report.page import write_report

FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
NAMES = [
    "</script><script>document.title='ran'</script>",
    "<img src=x onerror=\"document.title='ran'\">",
    "</title></svg><!--",
    "$script ${scene} &amp;",
    "Müller 肺",
]


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*FLAGS.split(), "disable-sync", "disable-3d-apis", "window-size=1240,950", *["no-sandbox"] * as_root]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


class Page:
    def __init__(self, browser, path):
        self.browser = browser
        browser.get(path.as_uri())

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        self.browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
        return [element.get_attribute("textContent") for element in self.all(selector)]

    def slide(self, mode, deviations):
        key = "\ue014" if deviations > 0 else "\ue012"  # the right and left arrows
        self.all("#sliders input")[mode].send_keys(key * round(10 * abs(deviations)))

    def volumes(self):
        return [float(text.split()[0]) for text in self.texts("#volumes output")]

    def picture(self):
        """(rows, columns, RGBA), clear where nothing is drawn."""
        self.texts("canvas")
        script = "return document.querySelector('canvas').toDataURL().split(',')[1]"
        return imread(io.BytesIO(b64decode(self.browser.execute_script(script))))


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, by default after writing it. The browser must log no error and no refused request."""

    def opened(model, *rest):
        if isinstance(model, shapemc.Model):
            write_report(tmp_path / "report.html", model, *rest)
            model = tmp_path
        return Page(browser, model / "report.html")

    yield opened
    assert browser.get_log("browser") == []


@pytest.fixture(scope="module")
def pair():
    """A large structure on the patient's right, and a small one behind and above on the left."""
    shapes, faces = blobs(5)
    both = np.concatenate([shapes, shapes[::-1] / 2 + [120, 100, 40]], axis=1)
    model = shapemc.learn(both, method="pca", faces=outward(shapes[0], faces, 2))
    structures = (Structure("right-lung", 0, 150), Structure("left-lung", 150, 300))
    return replace(model, domain=replace(model.domain, structures=structures))


def outward(points, faces, copies=1):
    mesh = shapemc.Mesh(points - points.mean(axis=0), faces)
    faces = np.where(np.sum(mesh.face_vectors * mesh.face_centres, axis=1, keepdims=True) > 0, faces, faces[:, ::-1])
    return np.concatenate([faces + copy * len(points) for copy in range(copies)])


def centres(picture):
    """The (row, column) of the blue structure, less that of the orange one."""
    drawn, blueness = picture[..., 3] > 0, picture[..., 2] - picture[..., 0]
    return np.argwhere(drawn & (blueness > 0)).mean(axis=0) - np.argwhere(drawn & (blueness < 0)).mean(axis=0)


def test_sliders_add_up_and_give_each_structures_volume(show, pair):
    def litres(coefficients):
        return [mesh.volume / 1e6 for mesh in pair.domain.meshes(pair.instance(coefficients))]

    page = show(pair)
    at_rest = page.picture()
    assert page.volumes() == pytest.approx(litres([]), abs=0.0051)
    page.slide(0, 2.5)
    page.slide(2, -2)
    assert page.volumes() == pytest.approx(litres([2.5, 0, -2]), abs=0.0051)
    assert page.volumes() != pytest.approx(litres([2.5]), abs=0.0051)
    assert not np.array_equal(page.picture(), at_rest)
    page.all("#reset")[0].click()
    assert np.array_equal(page.picture(), at_rest)


def test_the_named_views_show_the_patient_from_that_side(show, pair):
    page = show(pair)
    signs = {}
    for button in page.all("#sides button"):
        button.click()
        signs[button.text] = np.sign(centres(page.picture())).tolist()
    # From the front the patient's right is on the left; from their right, their front is on the right.
    expected = {"Front": [1, -1], "Back": [1, 1], "Right": [1, 1], "Left": [1, -1], "Top": [1, -1], "Bottom": [-1, -1]}
    assert signs == expected


def test_the_nearer_surface_hides_the_farther_one(show, pair):
    mean = pair.mean - np.repeat([[0, 0, 0], [120, -100, 40]], 150, axis=0)
    page = show(replace(pair, mean=mean))
    front = page.picture()
    page.all("#sides button")[1].click()
    assert not (front[..., 0] > front[..., 2]).any()
    assert (page.picture()[..., 0] > page.picture()[..., 2]).any()


def test_dragging_turns_the_model(show, pair, browser):
    from selenium.webdriver import ActionChains

    page = show(pair)
    ActionChains(browser, 0).drag_and_drop_by_offset(page.all("canvas")[0], 360, 0).perform()
    assert centres(page.picture())[1] > 0


def test_names_stay_text(show, pair, browser):
    model = replace(
        pair, domain=replace(pair.domain, structures=(Structure(NAMES[0], 0, 150), Structure(NAMES[1], 150, 300)))
    )
    page = show(model, NAMES, [{"case": name, "status": "check", "notes": name} for name in NAMES])
    assert page.texts("#quality .name") == page.texts("#quality td:nth-child(3)") == NAMES
    assert [text.rpartition(":")[0] for text in page.texts("figure:last-child circle title")] == NAMES
    assert page.texts("#volumes span") == [f"Volume, {name}" for name in NAMES[:2]]
    assert browser.title == f"Shape model: {NAMES[0]} and {NAMES[1]}"
    assert (len(page.all("script")), page.all("img")) == (2, [])


@pytest.mark.parametrize("kind", ["contour", "points", "displacements", "intensities", "graph"])
def test_models_without_a_surface_are_drawn_and_move(show, kind):
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    ring = np.c_[np.cos(angles), np.sin(angles)]
    fields = wobbles(ring, 4, np.random.default_rng(0), dims=2) / 10
    data, positions = {
        "contour": (ring + fields, None),
        "points": (blobs(4)[0], None),
        "displacements": (fields, ring),
        "intensities": (fields[..., 0], ring),
        "graph": (fields[..., 0], None),
    }[kind]
    page = show(shapemc.learn(data, positions=positions, method="pca"))
    at_rest = page.picture()
    page.slide(0, 1)
    assert 0.001 < at_rest[..., 3].mean() < 0.2
    assert not np.array_equal(page.picture(), at_rest)
    assert page.volumes() == []


def test_a_large_model_makes_a_small_page_with_true_volumes(show, tmp_path):
    shapes, faces = blobs(3, points=50_000)
    model = shapemc.learn(shapes, method="pca", faces=outward(shapes[0], faces))
    page = show(model)
    page.slide(0, 3)
    assert (tmp_path / "report.html").stat().st_size < 500_000
    assert page.volumes() == pytest.approx([model.domain.litres(model.instance([3]))], abs=0.007)


def test_builds_and_evaluations_report_their_cases_but_no_path(show, tmp_path):
    shapes, faces = blobs(4)
    folder = tmp_path / "ward_seven"
    for number, shape in enumerate(shapes):
        write_mesh(shapemc.Mesh(shape, faces), folder / f"p{number}.vtp")
    (folder / "torn.vtp").write_text("cut short")
    options = {"in_correspondence": True, "skip_bad": True}
    shapemc.build(folder, tmp_path / "built", method="pca", **options)
    evaluation = shapemc.evaluate(folder, tmp_path / "scored", methods=["pca", "fem"], **options)
    for out, charts in (("built", 2), ("scored", 7)):
        page, text = show(tmp_path / out), (tmp_path / out / "report.html").read_text(encoding="utf-8")
        assert sorted(page.texts("#quality .name")) == ["p0", "p1", "p2", "p3", "torn"]
        assert len(page.all("figure svg")) == charts
        assert "Research software" in page.texts("header")[0]
        assert not any(word in text for word in ("ward_seven", tmp_path.name, "://"))
    assert float(page.texts("#scores td")[2]) == pytest.approx(evaluation.score("pca", 2).completion, rel=0.005)
