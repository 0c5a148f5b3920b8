import csv
import json

import numpy as np
import pytest
import pyvista as pv
from vtkmodules.vtkIOLegacy import vtkDataSetWriter

from beans import bean, polydata
from shapemc import InputError
from shapemc.io.meshes import MESH_FORMATS, read_mesh, read_mesh_with_data, write_mesh
from shapemc.io.points import read_points, write_points
from shapemc.io.tables import read_table, write_table

POINTS = np.array([[1.5, -2.25, 3.0], [4.0, 5.5, -6.0], [-7.0, 8.0, 9.75]])
FLIPPED = POINTS * [-1, -1, 1]


@pytest.mark.parametrize("ending", MESH_FORMATS)
def test_a_mesh_comes_back_and_states_its_space(tmp_path, ending):
    mesh, path = bean(0, 2), tmp_path / f"Lunge ü{ending.upper()}"
    write_mesh(mesh, path)
    assert read_mesh(path, space="RAS").corners == pytest.approx(mesh.corners, abs=1e-4)


@pytest.mark.parametrize("ending", [".vtk", ".ply", ".stl", ".obj"])
def test_a_ras_tag_in_the_header_is_obeyed(tmp_path, ending):
    mesh, path = bean(0, 2), tmp_path / f"a{ending}"
    write_mesh(mesh, path)
    path.write_bytes(path.read_bytes().replace(b"LPS", b"RAS"))
    assert read_mesh(path).corners == pytest.approx(mesh.corners * [-1, -1, 1], abs=1e-4)


def test_an_object_must_state_its_space():
    mesh = bean(0, 1)
    with pytest.raises(InputError, match="space"):
        read_mesh(polydata(mesh))
    assert read_mesh(polydata(mesh), "RAS").points == pytest.approx(mesh.points * [-1, -1, 1])


def test_values_at_the_points_come_back(tmp_path):
    mesh = bean(0, 1)
    write_mesh(mesh, tmp_path / "a.vtp", {"observed": mesh.points[:, 0] > 0, "places": mesh.points})
    _, values = read_mesh_with_data(tmp_path / "a.vtp")
    assert np.array_equal(values["observed"], mesh.points[:, 0] > 0)
    assert np.array_equal(values["places"], mesh.points)


@pytest.mark.parametrize("binary", [True, False])
def test_a_ply_file_with_colours_and_mixed_polygons_reads_as_in_vtk(tmp_path, binary):
    surface = pv.Cylinder(resolution=9).clean().merge(pv.Cone(center=(3, 0, 0)))
    surface.save(tmp_path / "a.ply", binary=binary, texture=np.full((surface.n_points, 3), 99, np.uint8))
    ours, theirs = read_mesh(tmp_path / "a.ply"), pv.read(tmp_path / "a.ply").triangulate()
    assert ours.points == pytest.approx(theirs.points, abs=1e-6)
    assert (len(ours.faces), ours.area) == pytest.approx((theirs.n_cells, theirs.area))


@pytest.mark.parametrize("version", [42, 51])
@pytest.mark.parametrize("form", [1, 2], ids=["text", "binary"])
def test_legacy_files_read_as_the_objects_that_vtk_wrote(tmp_path, version, form):
    mixed = pv.Cylinder(resolution=9).clean() + pv.Line()
    for data in (mixed, pv.Sphere().strip(), pv.PolyData(mixed.points), pv.Icosphere(nsub=1).delaunay_3d()):
        data.field_data["SPACE"] = ["RAS"]
        data.GetPoints().GetData().GetRange(-1)  # which VTK then writes as metadata
        vtkDataSetWriter(
            file_name=str(tmp_path / "a.vtk"), file_version=version, file_type=form, input_data=data
        ).Write()
        ours, theirs = read_mesh(tmp_path / "a.vtk"), read_mesh(data)
        assert ours.points == pytest.approx(theirs.points, abs=1e-5)
        assert (len(ours.faces), ours.area, ours.volume) == pytest.approx(
            (len(theirs.faces), theirs.area, theirs.volume), abs=1e-4
        )


def test_a_legacy_image_is_named_as_one(tmp_path):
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


@pytest.mark.parametrize("ending", [".csv", ".mrk.json", ".particles"])
def test_points_come_back_exactly(tmp_path, ending):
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
        ('label,r,a,s,defined\n"a, b",1.5,-2.25,3,1\nc,4,5.5,-6,1\nd,-7,8,9.75,1\n', FLIPPED),
        ("apex,1.5,-2.25\nbase,4,5.5\nhilum,-7,8\nTotal,-1.5,11.25\n", POINTS[:, :2]),
        ("nan nan nan\n4 5.5 -6\n-7 8 9.75\n", POINTS * [[np.nan], [1], [1]]),
        ("l,p,s,defined\n1.5,-2.25,3,1\n0,0,0,0\n-7,8,9.75,1\n", POINTS * [[1], [np.nan], [1]]),
        ("x,y,z\n1.5,-2.25,3\nNA,NA,NA\n-7,8,9.75\n", POINTS * [[1], [np.nan], [1]]),
        ("x,y,z\n1.5,-2.25,3\n,,\n-7,8,9.75\n", POINTS[[0, 2]]),
    ],
)
def test_tables_of_points_as_people_save_them(tmp_path, text, expected):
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
def test_an_ambiguous_table_names_its_cause(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_points(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("CoordinateSystem = 0", FLIPPED),
        ("CoordinateSystem = RAS", FLIPPED),
        ("CoordinateSystem = 1", POINTS),
        ("CoordinateSystem = LPS", POINTS),
        ("Markups fiducial file version = 5.0", POINTS),
        ("Fiducial List file", FLIPPED),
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


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", "@SUM(A1)", "-x", "+y", 'a,"b"', "Müller", "# one"]
    write_table(tmp_path / "a.csv", [{"case": name, "value": -1.5} for name in names])
    cells = list(csv.reader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))[1:]
    assert not any(name.startswith(tuple("=+-@")) for name, _ in cells)
    assert read_table(tmp_path / "a.csv", "case") == [{"case": name, "value": "-1.5"} for name in names]


def test_slicers_own_files_agree_across_formats_and_spaces(data):
    folder = data / "slicer_files" / "slicermorph"
    old, new = (read_points(folder / f"Gorilla_template_LM1.{ending}") for ending in ("fcsv", "json"))
    assert old == pytest.approx(new)
    ply, vtk = (read_mesh(folder / f"Gor_template_low_res.{ending}") for ending in ("ply", "vtk"))
    assert ply.points.min(axis=0) == pytest.approx(vtk.points.min(axis=0), abs=0.5)
    assert read_points(data / "imm_faces" / "01-1m.asf").shape == (58, 2)
