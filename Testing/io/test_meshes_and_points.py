"""Reading and writing meshes, point sets and tables."""

import csv
import json
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import pyvista as pv
from vtkmodules.vtkIOLegacy import vtkDataSetWriter

from beans import bean, bean_image, polydata
from shapemc import InputError, Mesh
from shapemc.io import vtk_process
from shapemc.io.images import read_image
from shapemc.io.meshes import MESH_FORMATS, read_mesh, read_mesh_with_data, write_mesh
from shapemc.io.points import read_points, write_points
from shapemc.io.shapes import save_shape
from shapemc.io.tables import read_table, write_table

POINTS = np.array([[1.5, -2.25, 3.0], [4.0, 5.5, -6.0], [-7.0, 8.0, 9.75]])
POINTS_READ_AS_RAS = POINTS * [-1, -1, 1]
PLY_VERTICES = ["element vertex 3", "property float x", "property float y", "property float z"]
PLY_VERTEX_LINES = [f"{x} {y} {z}" for x, y, z in POINTS]


@pytest.mark.parametrize("ending", MESH_FORMATS)
def test_a_written_mesh_is_read_back_and_states_its_space(tmp_path, ending):
    mesh = bean(0, 2)
    path = tmp_path / f"Lunge ü{ending.upper()}"
    write_mesh(mesh, path)
    assert read_mesh(path, space="RAS").corners == pytest.approx(mesh.corners, abs=1e-4)


@pytest.mark.parametrize("ending", [".vtk", ".ply", ".stl", ".obj"])
def test_a_mesh_with_a_ras_comment_is_converted_to_lps(tmp_path, ending):
    mesh = bean(0, 2)
    path = tmp_path / f"a{ending}"
    write_mesh(mesh, path)
    path.write_bytes(path.read_bytes().replace(b"LPS", b"RAS"))
    assert read_mesh(path).corners == pytest.approx(mesh.corners * [-1, -1, 1], abs=1e-4)


def test_an_object_must_state_its_space():
    mesh = bean(0, 1)
    with pytest.raises(InputError, match="space"):
        read_mesh(polydata(mesh))
    assert read_mesh(polydata(mesh), "RAS").points == pytest.approx(mesh.points * [-1, -1, 1])


def test_point_data_is_read_back_from_vtp(tmp_path):
    mesh = bean(0, 1)
    write_mesh(mesh, tmp_path / "a.vtp", {"observed": mesh.points[:, 0] > 0, "places": mesh.points})
    _, values = read_mesh_with_data(tmp_path / "a.vtp")
    assert np.array_equal(values["observed"], mesh.points[:, 0] > 0)
    assert np.array_equal(values["places"], mesh.points)


@pytest.mark.parametrize("binary", [True, False])
def test_a_ply_file_with_colours_and_mixed_polygons_reads_as_in_vtk(tmp_path, binary):
    surface = pv.Cylinder(resolution=9).clean().merge(pv.Cone(center=(3, 0, 0)))
    surface.save(tmp_path / "a.ply", binary=binary, texture=np.full((surface.n_points, 3), 99, np.uint8))
    mesh = read_mesh(tmp_path / "a.ply")
    expected = pv.read(tmp_path / "a.ply").triangulate()
    assert mesh.points == pytest.approx(expected.points, abs=1e-6)
    assert (len(mesh.faces), mesh.area) == pytest.approx((expected.n_cells, expected.area))


@pytest.mark.parametrize("version", [42, 51])
@pytest.mark.parametrize("form", [1, 2], ids=["text", "binary"])
def test_legacy_files_read_as_the_objects_that_vtk_wrote(tmp_path, version, form):
    mixed = pv.Cylinder(resolution=9).clean() + pv.Line()
    for data in (mixed, pv.Sphere().strip(), pv.PolyData(mixed.points), pv.Icosphere(nsub=1).delaunay_3d()):
        data.field_data["SPACE"] = ["RAS"]
        data.GetPoints().GetData().GetRange(-1)  # VTK stores the range, and writes it as metadata.
        vtkDataSetWriter(
            file_name=str(tmp_path / "a.vtk"), file_version=version, file_type=form, input_data=data
        ).Write()
        mesh = read_mesh(tmp_path / "a.vtk")
        expected = read_mesh(data)
        assert mesh.points == pytest.approx(expected.points, abs=1e-5)
        assert (len(mesh.faces), mesh.area, mesh.volume) == pytest.approx(
            (len(expected.faces), expected.area, expected.volume), abs=1e-4
        )


def test_a_legacy_vtk_image_is_refused_with_its_type(tmp_path):
    pv.ImageData(dimensions=(2, 2, 2)).save(tmp_path / "a.vtk")
    with pytest.raises(InputError, match="STRUCTURED_POINTS"):
        read_mesh(tmp_path / "a.vtk")


def test_an_obj_file_keeps_its_points_whatever_their_normals(tmp_path):
    points = "v 0 0 0\r\nv 1 0 0 0.5 0.5 0.5\r\nv 0 1 0\r\nv 0 0 1 # apex\r\nvn 0 0 1\r\nvn 0 1 0\r\n"
    (tmp_path / "a.obj").write_bytes(
        f"{points}g all\nf 3//1 2//1 1//1\nf 1//2 2//2 \\\n4//2\nf -3 -2 -1\nf 1 4 3".encode()
    )
    mesh = read_mesh(tmp_path / "a.obj")
    assert mesh.points.tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]]
    assert mesh.volume == pytest.approx(1 / 6)


def test_quads_and_strips_become_triangles():
    for surface in (pv.Cube(), pv.Cube().triangulate().strip()):
        assert abs(read_mesh(surface, "LPS").volume) == pytest.approx(1)


@pytest.mark.parametrize("ending", MESH_FORMATS)
@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("share", [0.01, 0.2, 0.5, 0.9])
def test_a_mesh_cut_short_is_refused_by_name(tmp_path, ending, binary, share):
    path = tmp_path / f"short{ending}"
    if ending == ".obj":
        write_mesh(bean(0, 2), path)
    else:
        polydata(bean(0, 2)).save(path, binary=binary, recompute_normals=False)
    assert len(read_mesh(path).faces) == 320
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=f"short{ending}"):
        read_mesh(path)


@pytest.mark.parametrize("ending", [".ply", ".vtk"])
@pytest.mark.parametrize("binary", [True, False])
def test_a_mesh_that_lacks_only_part_of_its_last_number_is_refused(tmp_path, ending, binary):
    path = tmp_path / f"short{ending}"
    polydata(bean(0, 2)).save(path, binary=binary, recompute_normals=False)
    path.write_bytes(path.read_bytes().rstrip()[:-1])
    with pytest.raises(InputError, match=f"short{ending}"):
        read_mesh(path)


def write_text_ply(path, header_lines, body_lines):
    path.write_text("\n".join(["ply", "format ascii 1.0", *header_lines, "end_header", *body_lines, ""]))
    return path


def test_a_textured_ply_file_keeps_its_points(tmp_path):
    header = [*PLY_VERTICES, "element face 2", "property list uchar int vertex_indices"]
    header.append("property list uchar float texcoord")
    # The two faces give each point different texture coordinates.
    faces = ["3 2 1 0 6 0 0 0 1 1 0", "3 0 1 2 6 0.5 0.5 0.2 0.2 0.7 0.7"]
    mesh = read_mesh(write_text_ply(tmp_path / "a.ply", header, [*PLY_VERTEX_LINES, *faces]))
    assert np.array_equal(mesh.points, POINTS)
    assert mesh.faces.tolist() == [[2, 1, 0], [0, 1, 2]]


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
@pytest.mark.parametrize("order", [("camera", "vertex", "face"), ("vertex", "camera", "face"), ("face", "vertex")])
def test_a_ply_file_is_read_whatever_the_order_of_its_elements(tmp_path, encoding, order):
    mesh = bean(0, 0)
    elements = {
        "camera": ("property short zoom\nproperty list uchar float view\n", "hB2f", [(7, 2, 0.5, 0.25)]),
        "vertex": ("property float x\nproperty float y\nproperty float z\n", "3f", mesh.points.tolist()),
        "face": ("property list int int vertex_indices\n", "4i", [(3, *face) for face in mesh.faces.tolist()]),
    }
    header = f"ply\nformat {encoding} 1.0\n"
    body = b""
    for name in order:
        properties, layout, rows = elements[name]
        header += f"element {name} {len(rows)}\n{properties}"
        for row in rows:
            binary_row = struct.pack((">" if "big" in encoding else "<") + layout, *row)
            body += " ".join(map(str, row)).encode() + b"\n" if encoding == "ascii" else binary_row
    (tmp_path / "a.ply").write_bytes(f"{header}end_header\n".encode() + body)
    result = read_mesh(tmp_path / "a.ply")
    assert result.points == pytest.approx(mesh.points, abs=1e-4)
    assert np.array_equal(result.faces, mesh.faces)


@pytest.mark.parametrize("name", ["a.ply", "a.vtk"])
def test_an_open_surface_needs_no_final_line_break_but_all_its_digits(tmp_path, name):
    mesh = bean(0, 2)
    mesh = Mesh(mesh.points, mesh.faces[5:])
    polydata(mesh).save(tmp_path / name, binary=False)
    content = (tmp_path / name).read_bytes().rstrip()
    (tmp_path / name).write_bytes(content)
    assert np.array_equal(read_mesh(tmp_path / name).faces, mesh.faces)
    (tmp_path / name).write_bytes(content[:-1])
    with pytest.raises(InputError, match="seems cut short"):
        read_mesh(tmp_path / name)


def test_a_point_cloud_needs_no_final_line_break_but_all_its_digits(tmp_path):
    points = bean(0, 0).points.round(3)
    text = f"# vtk DataFile Version 3.0\n\nASCII\nDATASET POLYDATA\nPOINTS {len(points)} double\n"
    text += "\n".join(f"{x:.3f} {y:.3f} {z:.3f}" for x, y, z in points)
    (tmp_path / "a.vtk").write_text(text)
    assert np.array_equal(read_mesh(tmp_path / "a.vtk").points, points)
    (tmp_path / "a.vtk").write_text(text[:-2])
    with pytest.raises(InputError, match="seems cut short"):
        read_mesh(tmp_path / "a.vtk")


def test_a_legacy_text_file_may_have_nan_in_its_point_data(tmp_path):
    surface = polydata(bean(0, 0))
    surface["thickness"] = np.full(surface.n_points, np.nan)
    surface.save(tmp_path / "a.vtk", binary=False)
    assert np.array_equal(read_mesh(tmp_path / "a.vtk").faces, bean(0, 0).faces)


def test_threads_that_read_whole_and_damaged_files_each_get_their_own_result(tmp_path):
    paths = [tmp_path / f"{seed}.ply" for seed in range(6)]
    for seed, path in enumerate(paths):
        write_mesh(bean(seed, 1), path)
    paths[2].write_bytes(paths[2].read_bytes()[:-300])
    with ThreadPoolExecutor(3) as threads:
        results = [threads.submit(read_mesh, path) for path in paths]
    assert isinstance(results[2].exception(), InputError)
    for seed in (0, 1, 3, 4, 5):
        assert results[seed].result().points == pytest.approx(bean(seed, 1).points, abs=1e-4)


def test_a_child_process_that_cannot_start_is_not_reported_as_damage(tmp_path, monkeypatch):
    write_mesh(bean(0, 0), tmp_path / "a.ply")
    (tmp_path / "exits.py").write_text("raise ImportError")
    monkeypatch.setattr(vtk_process, "_children", {})
    monkeypatch.setattr(vtk_process, "__file__", str(tmp_path / "exits.py"))
    with pytest.raises(OSError, match="cannot import VTK"):
        read_mesh(tmp_path / "a.ply")


def test_a_result_is_saved_as_a_mesh_as_points_or_as_labels(tmp_path):
    mesh = bean(0, 1)
    labels = bean_image(0, spacing=(6.0, 6.0, 6.0))
    for name in ("a.vtp", "a.csv", "a.nrrd"):
        save_shape(tmp_path / name, mesh, {"height": mesh.points[:, 2]}, labels)
    assert np.array_equal(read_mesh_with_data(tmp_path / "a.vtp")[1]["height"], mesh.points[:, 2])
    assert np.array_equal(read_points(tmp_path / "a.csv"), mesh.points)
    assert read_image(tmp_path / "a.nrrd").GetSize() == labels.GetSize()


@pytest.mark.parametrize(
    ("name", "cause"), [("a.nrrd", "needs the grid"), ("a.stl", "no surface"), ("a.png", "end in")]
)
def test_a_result_that_a_format_cannot_hold_is_refused(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        save_shape(tmp_path / name, Mesh(POINTS, np.empty((0, 3), int)))
    assert not any(tmp_path.iterdir())


def test_the_points_of_a_mesh_can_be_read_and_written(tmp_path):
    mesh = bean(0, 0)
    write_points(mesh, tmp_path / "a.csv")
    assert np.array_equal(read_points(tmp_path / "a.csv"), mesh.points)
    assert np.array_equal(read_points(mesh, space="RAS"), mesh.points)


@pytest.mark.parametrize("ending", [".csv", ".mrk.json", ".particles"])
def test_written_points_are_read_back_exactly(tmp_path, ending):
    points = np.random.default_rng(0).normal(size=(7, 3))
    write_points(points, tmp_path / f"a{ending}")
    assert np.array_equal(read_points(tmp_path / f"a{ending}"), points)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.5,-2.25,3\n4,5.5,-6\n-7,8,9.75", POINTS),
        ("\ufeffX;Y;Z\r\n1,5;-2,25;3\r\n;;\r\n4;5,5;-6\r\n-7;8;9,75\r\n", POINTS),
        ("Landmarks\n\nid\tz (mm)\ty (mm)\tx (mm)\n1\t3\t-2.25\t1.5\n2\t-6\t5.5\t4\n3\t9.75\t8\t-7\n", POINTS),
        ("  1.5  -2.25 3e0\n4 5.5 -6\n-7 8 9.75\n\n", POINTS),
        ('label,r,a,s,defined\n"a, b",1.5,-2.25,3,1\nc,4,5.5,-6,1\nd,-7,8,9.75,1\n', POINTS_READ_AS_RAS),
        ("apex,1.5,-2.25\nbase,4,5.5\nhilum,-7,8\nTotal,-1.5,11.25\n", POINTS[:, :2]),
        ("nan nan nan\n4 5.5 -6\n-7 8 9.75\n", POINTS * [[np.nan], [1], [1]]),
        ("l,p,s,defined\n1.5,-2.25,3,1\n0,0,0,0\n-7,8,9.75,1\n", POINTS * [[1], [np.nan], [1]]),
        ("x,y,z\n1.5,-2.25,3\nNA,NA,NA\n-7,8,9.75\n", POINTS * [[1], [np.nan], [1]]),
        ("x,y,z\n1.5,-2.25,3\n,,\n-7,8,9.75\n", POINTS[[0, 2]]),
    ],
)
def test_point_tables_are_read_in_the_forms_that_spreadsheets_save(tmp_path, text, expected):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert np.array_equal(read_points(tmp_path / "a.csv"), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,5,6,7\n2,8,9,1\n", "4 columns"),
        ("1,5,6\n2,8,9\n3,1,1\n4,0,2\n", "counts the rows"),
        ("x,y,z\n1,2,3\n4,five,6\n", "Line 3 has 'five'"),
        ("x,y,z\n1,5,2,5,3,5\n", "more cells"),
        ('x,y,z\n"1,234",2.5,3\n', "Line 2 has '1,234'"),
        ("x,y,z\n1,2,3\n4,5\n", "Line 3"),
        ("one,2,3\n4,5,6\n7,8,0\n", "Line 1 has 'one'"),
        ("1 2\n4 5 6\n7 8\n", "Line 2 has more numbers"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_points(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("CoordinateSystem = 0", POINTS_READ_AS_RAS),
        ("CoordinateSystem = RAS", POINTS_READ_AS_RAS),
        ("CoordinateSystem = 1", POINTS),
        ("CoordinateSystem = LPS", POINTS),
        ("Markups fiducial file version = 5.0", POINTS),
        ("Fiducial List file", POINTS_READ_AS_RAS),
    ],
)
def test_a_fiducial_list_is_read_in_its_own_space(tmp_path, header, expected):
    lines = [f"id,{x},{y},{z},0,0,0,1,1,1,0,F,," for x, y, z in POINTS]
    (tmp_path / "a.fcsv").write_text("\n".join([f"# {header}", *lines]))
    assert np.array_equal(read_points(tmp_path / "a.fcsv"), expected)


def test_a_skipped_markup_is_not_observed(tmp_path):
    controls = [{"position": [1, 2, 3]}, {"position": "", "positionStatus": "missing"}]
    (tmp_path / "a.mrk.json").write_text(
        json.dumps({"markups": [{"coordinateSystem": "RAS", "controlPoints": controls}]})
    )
    assert np.array_equal(read_points(tmp_path / "a.mrk.json"), [[-1, -2, 3], [np.nan] * 3], equal_nan=True)


def test_text_that_looks_like_a_formula_is_escaped_and_read_back(tmp_path):
    names = ["=1+1", "@SUM(A1)", "-x", "+y", 'a,"b"', "Müller", "# one"]
    write_table(tmp_path / "a.csv", [{"case": name, "value": -1.5} for name in names])
    cells = list(csv.reader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))[1:]
    assert not any(name.startswith(tuple("=+-@")) for name, _ in cells)
    assert read_table(tmp_path / "a.csv", "case") == [{"case": name, "value": "-1.5"} for name in names]


def test_real_slicer_files_agree_across_formats_and_spaces(data):
    folder = data / "slicer_files" / "slicermorph"
    fcsv_points = read_points(folder / "Gorilla_template_LM1.fcsv")
    assert fcsv_points == pytest.approx(read_points(folder / "Gorilla_template_LM1.json"))
    ply = read_mesh(folder / "Gor_template_low_res.ply")
    vtk = read_mesh(folder / "Gor_template_low_res.vtk")
    assert ply.points.min(axis=0) == pytest.approx(vtk.points.min(axis=0), abs=0.5)
    assert read_points(data / "imm_faces" / "01-1m.asf").shape == (58, 2)
