"""The report, in a real browser with no graphics card."""

import io
import re
from base64 import b64decode
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.image import imread

import shapemc
from chromium import has_chromium, start_chromium
from populations import blobs, wobbles
from shapemc.fitting.screening import SuspectedFault
from shapemc.io.meshes import write_mesh
from shapemc.models.domain import Structure
from shapemc.report.case_view import CaseView
from shapemc.report.drawing import ANATOMICAL_VIEWS
from shapemc.report.page import write_report

RIGHT_ARROW = "\ue014"
LEFT_ARROW = "\ue012"
# Names that would run as a script, or break the page, if they were not escaped.
MARKUP_NAMES = [
    "</script><script>document.title='ran'</script>",
    "<img src=x onerror=\"document.title='ran'\">",
    "</title></svg><!--",
    "$script ${scene} &amp;",
    "Müller 肺",
]


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("selenium")
    if not has_chromium():
        pytest.skip("chromium and chromedriver are not on the PATH")
    with start_chromium() as session:
        yield session


class Page:
    """A report that is open in the browser."""

    def __init__(self, browser, path):
        self.browser = browser
        browser.get(path.as_uri())

    def find_all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        """Wait until the page has been drawn, and return the text of each matching element."""
        self.browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
        return [element.get_attribute("textContent") for element in self.find_all(selector)]

    def slide(self, mode, deviations):
        key = RIGHT_ARROW if deviations > 0 else LEFT_ARROW
        self.find_all("#sliders input")[mode].send_keys(key * round(10 * abs(deviations)))

    def volumes(self):
        return [float(text.split()[0]) for text in self.texts("#volumes output")]

    def click(self, selector, index=0):
        self.find_all(selector)[index].click()

    def picture(self, canvas="canvas"):
        """Return the canvas as (rows, columns, RGBA). It is transparent where nothing is drawn."""
        self.texts("canvas")
        script = "return document.querySelector(arguments[0]).toDataURL().split(',')[1]"
        return imread(io.BytesIO(b64decode(self.browser.execute_script(script, canvas))))


@pytest.fixture
def show(browser, tmp_path):
    """A function that opens the report of a model or of a folder. The browser must log no error."""

    def open_report(source, *report_arguments):
        if isinstance(source, shapemc.Model):
            write_report(tmp_path / "report.html", source, *report_arguments)
            return Page(browser, tmp_path / "report.html")
        return Page(browser, source / "report.html")

    yield open_report
    assert browser.get_log("browser") == []


@pytest.fixture(scope="module")
def two_structures():
    """A large structure on the patient's right, and a small one behind and above on the left."""
    shapes, faces = blobs(5)
    both = np.concatenate([shapes, shapes[::-1] / 2 + [120, 100, 40]], axis=1)
    model = shapemc.learn(both, method="pca", faces=outward_faces(shapes[0], faces, 2))
    structures = (Structure("right-lung", 0, 150), Structure("left-lung", 150, 300))
    return replace(model, domain=replace(model.domain, structures=structures))


def outward_faces(points, faces, copies=1):
    """Return the faces of a roughly round shape, turned outward, for several copies of its points."""
    mesh = shapemc.Mesh(points - points.mean(axis=0), faces)
    points_outward = np.sum(mesh.face_vectors * mesh.face_centres, axis=1, keepdims=True) > 0
    faces = np.where(points_outward, faces, faces[:, ::-1])
    return np.concatenate([faces + copy * len(points) for copy in range(copies)])


def blue_offset(picture):
    """Return the (row, column) centre of the blue structure minus that of the orange one."""
    is_drawn = picture[..., 3] > 0
    blueness = picture[..., 2] - picture[..., 0]
    blue_centre = np.argwhere(is_drawn & (blueness > 0)).mean(axis=0)
    orange_centre = np.argwhere(is_drawn & (blueness < 0)).mean(axis=0)
    return blue_centre - orange_centre


def test_the_sliders_combine_and_show_volumes_until_all_is_reset(show, two_structures):
    def litres(coefficients):
        return [mesh.volume / 1e6 for mesh in two_structures.domain.meshes(two_structures.instance(coefficients))]

    page = show(two_structures)
    mean_picture = page.picture()
    assert page.volumes() == pytest.approx(litres([]), abs=0.0051)
    page.slide(0, 2.5)
    page.slide(2, -2)
    assert page.volumes() == pytest.approx(litres([2.5, 0, -2]), abs=0.0051)
    assert page.volumes() != pytest.approx(litres([2.5]), abs=0.0051)
    assert not np.array_equal(page.picture(), mean_picture)
    page.click(".explorer .views button", 2)
    page.click(".explorer .zoom-in")
    page.click(".explorer .reset")
    assert np.array_equal(page.picture(), mean_picture)


def test_the_named_views_show_the_patient_from_that_side(show, two_structures):
    page = show(two_structures)
    signs = {}
    letters = {}
    for button in page.find_all(".explorer .views button"):
        button.click()
        signs[button.text] = np.sign(blue_offset(page.picture())).tolist()
        letters[button.text] = tuple(page.texts(".explorer .letters b"))
    # From the front the patient's right is on the left; from their right, their front is on the right.
    assert signs == {
        "Anterior": [1, -1],
        "Posterior": [1, 1],
        "From the right": [1, 1],
        "From the left": [1, -1],
        "Superior": [-1, 1],
        "Inferior": [-1, -1],
    }
    assert letters == {view.name: view.letters for view in ANATOMICAL_VIEWS}


def test_the_nearer_surface_hides_the_farther_one(show, two_structures):
    mean = two_structures.mean - np.repeat([[0, 0, 0], [120, -100, 40]], 150, axis=0)
    page = show(replace(two_structures, mean=mean))
    front = page.picture()
    page.find_all(".explorer .views button")[1].click()
    assert not (front[..., 0] > front[..., 2]).any()
    assert (page.picture()[..., 0] > page.picture()[..., 2]).any()


def test_dragging_rotates_the_model(show, two_structures, browser):
    from selenium.webdriver import ActionChains

    page = show(two_structures)
    ActionChains(browser, 0).drag_and_drop_by_offset(page.find_all("canvas")[0], 360, 0).perform()
    assert blue_offset(page.picture())[1] > 0


def test_names_with_markup_are_shown_as_text(show, two_structures, browser):
    structures = (Structure(MARKUP_NAMES[0], 0, 150), Structure(MARKUP_NAMES[1], 150, 300))
    model = replace(two_structures, domain=replace(two_structures.domain, structures=structures))
    views = [CaseView(name, model.mean, np.arange(300) < 9) for name in MARKUP_NAMES]
    page = show(model, views, [{"case": name, "status": "check", "notes": name} for name in MARKUP_NAMES])
    assert page.texts("#quality .name") == page.texts("#quality td:nth-child(3)") == MARKUP_NAMES
    assert [text.rpartition(":")[0] for text in page.texts("figure:last-child circle title")] == MARKUP_NAMES
    assert page.texts("#volumes span") == [f"Volume, {name}" for name in MARKUP_NAMES[:2]]
    assert browser.title == f"Shape model: {MARKUP_NAMES[0]} and {MARKUP_NAMES[1]}"
    assert (len(page.find_all("script")), page.find_all("img")) == (2, [])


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
    mean_picture = page.picture()
    page.slide(0, 1)
    assert 0.001 < mean_picture[..., 3].mean() < 0.2
    assert not np.array_equal(page.picture(), mean_picture)
    assert page.volumes() == []


def test_a_large_model_makes_a_small_page_with_true_volumes(show, tmp_path):
    shapes, faces = blobs(3, points=50_000)
    model = shapemc.learn(shapes, method="pca", faces=outward_faces(shapes[0], faces))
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
    built = shapemc.build(folder, tmp_path / "built", method="pca", **options)
    evaluation = shapemc.evaluate(folder, tmp_path / "scored", methods=["pca", "fem"], **options)
    for out, charts in (("built", 2), ("scored", 7)):
        page = show(tmp_path / out)
        text = (tmp_path / out / "report.html").read_text(encoding="utf-8")
        assert sorted(page.texts("#quality .name")) == ["p0", "p1", "p2", "p3", "torn"]
        assert len(page.find_all("figure svg")) == charts
        assert page.texts("#quality td")[:3] == ["torn", "Skipped", built.quality[0].notes]
        assert "Research software" in page.texts("header")[0]
        assert not any(word in text for word in ("ward_seven", tmp_path.name, "://"))
    assert float(page.texts("#scores td")[2].split()[0]) == pytest.approx(
        evaluation.score("pca", 2).completion, rel=0.005
    )


def test_the_colour_scale_reaches_the_largest_change(show, two_structures):
    page = show(two_structures)
    page.click(".explorer option", 1)
    page.slide(0, 3)
    page.slide(1, 3)
    largest = np.linalg.norm(two_structures.instance([3, 3]) - two_structures.mean, axis=1).max()
    end_of_scale = float(page.texts(".explorer .legend")[0].removeprefix("0").split()[0])
    assert largest <= end_of_scale <= 1.1 * largest


def test_the_sliders_and_the_shape_agree_after_the_back_button(show, two_structures, browser):
    page = show(two_structures)
    page.slide(0, 2)
    browser.execute_script("addEventListener('unload', () => {})")  # This makes the browser load the page again.
    browser.get("about:blank")
    browser.back()
    volumes = page.volumes()
    deviations = float(page.find_all("#sliders input")[0].get_property("value"))
    meshes = two_structures.domain.meshes(two_structures.instance([deviations]))
    assert volumes == pytest.approx([mesh.volume / 1e6 for mesh in meshes], abs=0.0051)


def test_two_fingers_zoom(show, two_structures, browser):
    page = show(two_structures)
    area = page.picture()[..., 3].sum()
    box = page.find_all("canvas")[0].rect
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    for kind, offsets in (("touchStart", (-100, 100)), ("touchMove", (-50, 50)), ("touchEnd", ())):
        fingers = [{"x": x + offset, "y": y, "id": finger} for finger, offset in enumerate(offsets)]
        browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    assert page.picture()[..., 3].sum() == pytest.approx(area / 4, rel=0.03)


def test_a_chart_is_saved_as_a_file_that_needs_no_page(show, two_structures, browser, tmp_path):
    from selenium.webdriver.support.wait import WebDriverWait

    page = show(two_structures)
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    for button, name in enumerate(("variance.svg", "variance.png")):
        page.click(".save button", button)
        WebDriverWait(browser, 20, 0.05).until(lambda _, name=name: (tmp_path / name).exists())
    svg = ElementTree.parse(tmp_path / "variance.svg").getroot()
    texts = [text.text for text in svg.iter("{http://www.w3.org/2000/svg}text")]
    assert {"Variance", "Each mode", "Share of the cohort's variance (%)"} <= set(texts)
    is_bar_colour = np.abs(255 * imread(tmp_path / "variance.png")[..., :3] - (0, 114, 178)).max(axis=2) < 2
    assert is_bar_colour.mean() > 0.01


# The cases

PREFIX = "Thorax_study_2024_"


@pytest.fixture
def case_page(show, two_structures):
    """Case 9 is suspect at the back of its left lung, 10 is cut off below its right lung, and 11 is fine and large."""
    mean = two_structures.mean
    nothing = np.zeros(300, bool)
    is_behind = np.r_[nothing[:150], mean[150:, 1] > np.quantile(mean[150:, 1], 0.85)]
    is_below = np.r_[mean[:150, 2] < np.quantile(mean[:150, 2], 0.15), nothing[:150]]
    leak = SuspectedFault(structure=0, is_leak=True, volume=60e3, centre=mean[:150].mean(axis=0))
    dent = SuspectedFault(structure=1, is_leak=False, volume=42e3, centre=mean[is_behind].mean(axis=0))
    views = [
        CaseView(f"{PREFIX}9", mean, nothing, is_behind, [leak, dent], learns_from_suspect=False),
        CaseView(f"{PREFIX}10", mean, is_below, nothing),
        CaseView(f"{PREFIX}11", mean * [1, 1, 1.5], nothing, nothing),
        CaseView(f"{PREFIX}12", mean, nothing, nothing, is_mirrored=True),
        CaseView(f"{PREFIX}13", mean, nothing, nothing),
    ]
    cells = [
        {"status": "check", "notes": "may be missing tissue", "missing_tissue_ml": 42.0, "volume_l": 10.5},
        {"status": "check", "notes": "cut off by the scan", "unobserved_percent": 7.5, "volume_l": 2.0},
        {"status": "ok", "volume_l": None},
        {"status": "check", "notes": "mirrored", "volume_l": 3.0},
        {"status": "ok", "volume_l": 9.0},
    ]
    return show(two_structures, views, [{"case": view.name, **row} for view, row in zip(views, cells, strict=True)])


def test_a_row_or_a_dot_shows_its_case_with_the_marked_region_in_view(case_page):
    def orange_and_blue_shares():
        picture = case_page.picture("#case canvas")
        red, _, blue, _ = picture[picture[..., 3] > 0].T
        return np.mean(red - blue > 0.25), np.mean(blue - red > 0.25)

    orange, blue = orange_and_blue_shares()
    assert (orange > 0.03, blue) == (True, 0)
    assert case_page.texts("#case .letters b") == ["L", "R", "S", "I"]
    text = case_page.find_all("#case")[0].text
    for words in ("42 mL", "posterior part of the left lung", "did not learn from the suspect", f"--exclude {PREFIX}9"):
        assert words in text
    assert "extra tissue: 60 mL in the central part of the right lung" in text
    assert case_page.texts("#quality td")[2] == "may be missing tissue (42 mL in the posterior part of the left lung)"

    case_page.click("#quality tbody tr", 1)
    orange, blue = orange_and_blue_shares()
    assert (orange, blue > 0.1) == (0, True)
    text = case_page.find_all("#case")[0].text
    assert ("inferior part of the right lung" in text, "7.5%" in text, "42 mL" in text) == (True, True, False)

    case_page.click('circle[data-case="2"]')
    assert case_page.texts("article.chosen h3") == [f"{PREFIX}11 OK"]
    assert case_page.texts("tr.chosen .name") == ["…11"]
    assert "outward" in case_page.texts("#case .key .legend")[0]


def test_a_mirrored_case_is_shown_on_its_own_side(case_page):
    silhouettes = []
    for row in (3, 4):
        case_page.click("#quality tbody tr", row)
        silhouettes.append(case_page.picture("#case canvas")[..., 3])
    mirrored, plain = silhouettes
    assert np.abs(mirrored[:, ::-1] - plain).sum() < 0.03 * plain.sum() < np.abs(mirrored - plain).sum()


def test_the_table_sorts_by_numbers_and_names(case_page):
    def names_after_choosing(heading):
        case_page.click("#quality th", heading)
        return [name.removeprefix("…") for name in case_page.texts("#quality .name")]

    assert names_after_choosing(3) == ["10", "12", "13", "9", "11"]
    assert names_after_choosing(3) == ["9", "13", "12", "10", "11"]
    assert names_after_choosing(0) == ["9", "10", "11", "12", "13"]
    assert case_page.find_all("[title]") == []


def test_printing_keeps_proportions_and_shows_each_flagged_case(case_page, browser):
    pdf = b64decode(browser.execute_cdp_cmd("Page.printToPDF", {})["data"])
    assert len(re.findall(rb"/Type /Page\b", pdf)) in (2, 3)  # This depends on the fonts.
    assert len(case_page.find_all("article canvas")) == 3
    assert case_page.picture('article[data-case="1"] canvas')[..., 3].mean() > 0.1
    assert case_page.find_all("canvas")[0].value_of_css_property("object-fit") == "contain"
