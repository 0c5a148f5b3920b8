import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from beans import bean, bean_centre, bean_image, bean_radius, distances_to, height_over_bean, torus
from shapemc.arrays import unit_vectors
from shapemc.geometry.affine import MIRROR, Affine, fit_pose
from shapemc.geometry.deformation import jacobians
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh_repair import self_intersecting_faces
from shapemc.geometry.remesh import remesh
from shapemc.imaging.images import grid_of
from shapemc.imaging.masks import Mask
from shapemc.imaging.surfaces import StructureSurface, remove_false_handles
from shapemc.registration.affine import find_orientation, is_mirrored
from shapemc.registration.atlas import mean_atlas
from shapemc.registration.bspline import propagate_landmarks, register_template
from shapemc.registration.surface_samples import SurfaceSamples, Template


def outline_of(image):
    grid = grid_of(image)
    return StructureSurface.from_mask(Mask.from_labels(sitk.GetArrayViewFromImage(image), grid, [1]), grid)


def target_of(mesh):
    return SurfaceSamples.from_surfaces([StructureSurface.from_mesh(mesh)], 8000)


@pytest.fixture(scope="module")
def template():
    return Template((remesh(bean(0), 800),))


@pytest.mark.parametrize("flip", [1, -1])
def test_an_oblique_mask_gives_its_true_surface(flip):
    direction = Rotation.from_rotvec([0.4, -0.7, 0.3]).as_matrix() * [1, flip, 1]
    outline = outline_of(bean_image(2, (1.0, 1.4, 2.5), direction))
    assert np.abs(height_over_bean(outline.mesh.points, 2)).mean() < 0.25
    assert outline.mesh.volume == pytest.approx(bean(2).volume, rel=0.03)
    assert not outline.on_border.any()


def test_islands_and_cavities_are_not_surface():
    image = bean_image(0)
    image[2:8, 2:8, 2:8], image[36:42, 36:42, 26:31] = 1, 0
    outline = outline_of(image)
    assert outline.mesh.is_sphere
    assert 0 < outline.dropped < 0.02


def test_a_mask_cropped_to_its_structure_is_not_cut_off():
    image = bean_image(0)
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(image)
    box = shapes.GetBoundingBox(1)
    assert not outline_of(sitk.RegionOfInterest(image, box[3:], box[:3])).on_border.any()


def test_the_template_lands_on_the_surface_without_folding(template):
    target = target_of(bean(3))
    deformation = register_template(template, target)
    placement = propagate_landmarks(template, deformation, target)
    moved = template.mesh.with_points(placement.points)
    out, back = np.abs(distances_to(bean(3), moved.points)), np.abs(distances_to(moved, bean(3).points))
    assert max(out.mean(), back.mean()) < 0.1
    assert placement.to_case[0] == pytest.approx(out.mean(), abs=0.02)
    assert placement.from_case[0] == pytest.approx(back.mean(), abs=0.02)
    assert not self_intersecting_faces(moved).any()
    inside = Grid.around(template.mesh.points, 6.0, 10.0).points().reshape(-1, 3)
    assert np.linalg.det(jacobians(deformation, inside)).min() > 0


def test_landmarks_follow_a_known_warp(template):
    def warp(points):
        return points * [1.15, 0.9, 1.05] + 3 * np.sin(points[:, [2, 0, 1]] / 30) + [30, 0, -20]

    moved = register_template(template, target_of(bean(0).with_points(warp(bean(0).points))))(template.mesh.points)
    assert np.linalg.norm(moved - warp(template.mesh.points), axis=1).mean() < 1.0


def test_the_scans_border_is_not_taken_for_anatomy(template):
    whole = register_template(template, SurfaceSamples.from_surfaces([outline_of(bean_image(1))]))(template.mesh.points)
    cropped = bean_image(1)[:, :, 21:]
    target, floor = SurfaceSamples.from_surfaces([outline_of(cropped)]), cropped.GetOrigin()[2]
    placement = propagate_landmarks(template, register_template(template, target), target)
    assert not placement.observed[whole[:, 2] < floor - 5].any()
    assert placement.observed[whole[:, 2] > floor + 7].all()
    assert placement.points[:, 2].min() < floor - 10
    assert np.linalg.norm(placement.points - whole, axis=1)[placement.observed].mean() < 2.0


@pytest.mark.parametrize("seed", range(4))
def test_a_shape_is_found_any_way_up(template, seed):
    turn = Affine(Rotation.random(random_state=seed).as_matrix(), np.zeros(3))
    target = target_of(bean(seed + 1)).rotated(turn)
    moved = register_template(template, target, find_orientation(template.samples, target))(template.mesh.points)
    assert fit_pose(template.mesh.points, moved).matrix == pytest.approx(turn.matrix, abs=0.15)


def test_a_mirror_image_is_told_from_its_original(template):
    assert is_mirrored(find_orientation(template.samples, target_of(bean(1)).rotated(MIRROR)))
    assert np.array_equal(find_orientation(template.samples, target_of(bean(1))).matrix, np.eye(3))


def test_a_tunnel_is_closed_but_a_true_hole_stays():
    image = bean_image(0, (1.0, 1.0, 1.0))
    image[:, 56:60, 56:60] = 0
    tunnelled = outline_of(image).mesh
    assert (tunnelled.handles, remove_false_handles(tunnelled).is_sphere) == (1, True)
    assert remove_false_handles(torus()).handles == 1


def test_a_symmetric_organ_that_leans_the_other_way_is_no_mirror_image():
    def leaning(seed, lean):
        x, y, z = unit_vectors(bean(seed).points - bean_centre(seed)).T
        points = np.c_[x, y, z] * bean_radius(np.c_[abs(x), y, z], seed)[:, None]
        return target_of(bean(seed).with_points(points + lean * points[:, [2]] * [1, 0, 0]))

    assert not is_mirrored(find_orientation(leaning(0, 0.14), leaning(1, -0.14)))


def test_a_real_lobe_of_other_proportions_is_not_turned_over(data):
    images = map(sitk.ReadImage, sorted(data.glob("lidc_lobe_masks/*.nrrd"))[:7:6])
    one, other = (SurfaceSamples.from_surfaces([outline_of(image == 5)], 4000).subsampled(400) for image in images)
    assert np.array_equal(find_orientation(one, other).matrix, np.eye(3))


def test_the_atlas_does_not_depend_on_its_seed():
    targets = [target_of(bean(seed)) for seed in range(4)]
    one, other = (mean_atlas([bean(seed)], targets, 500, lambda f, items: list(map(f, items))) for seed in (0, 3))
    seeds_apart = np.abs(distances_to(bean(0), fit_pose(bean(3).points, bean(0).points)(bean(3).points))).mean()
    assert np.abs(distances_to(one.mesh, other.mesh.points)).mean() < 0.2 * seeds_apart
