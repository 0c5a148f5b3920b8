"""Surfaces from masks, their registration and the atlas, on synthetic beans whose true shape is known."""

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


def surface_of_image(image):
    grid = grid_of(image)
    return StructureSurface.from_mask(Mask.from_labels(sitk.GetArrayViewFromImage(image), grid, [1]), grid)


def samples_of_image(image):
    return SurfaceSamples.from_surfaces([surface_of_image(image)])


def samples_of_mesh(mesh):
    return SurfaceSamples.from_surfaces([StructureSurface.from_mesh(mesh)], 8000)


def mean_distance(mesh, points):
    return np.abs(distances_to(mesh, points)).mean()


@pytest.fixture(scope="module")
def template():
    return Template((remesh(bean(0), 800),))


@pytest.mark.parametrize("handedness", [1, -1])
def test_an_oblique_mask_gives_its_true_surface(handedness):
    direction = Rotation.from_rotvec([0.4, -0.7, 0.3]).as_matrix() * [1, handedness, 1]
    surface = surface_of_image(bean_image(2, (1.0, 1.4, 2.5), direction))
    assert np.abs(height_over_bean(surface.mesh.points, 2)).mean() < 0.25
    assert surface.mesh.volume == pytest.approx(bean(2).volume, rel=0.03)
    assert not surface.on_border.any()


def test_islands_and_cavities_are_left_out_of_the_surface():
    image = bean_image(0)
    image[2:8, 2:8, 2:8] = 1
    image[36:42, 36:42, 26:31] = 0
    surface = surface_of_image(image)
    assert surface.mesh.is_sphere
    assert 0 < surface.dropped < 0.02


def test_a_mask_cropped_to_its_bounding_box_is_not_cut_off():
    image = bean_image(0)
    statistics = sitk.LabelShapeStatisticsImageFilter()
    statistics.Execute(image)
    box = statistics.GetBoundingBox(1)
    cropped = sitk.RegionOfInterest(image, size=box[3:], index=box[:3])
    assert not surface_of_image(cropped).on_border.any()


def test_the_registered_template_lies_on_the_target_without_folds(template):
    target = samples_of_mesh(bean(3))
    deformation = register_template(template, target)
    landmarks = propagate_landmarks(template, deformation, target)

    deformed = template.mesh.with_points(landmarks.points)
    to_case = mean_distance(bean(3), deformed.points)
    from_case = mean_distance(deformed, bean(3).points)
    assert max(to_case, from_case) < 0.1
    assert landmarks.to_case[0] == pytest.approx(to_case, abs=0.02)
    assert landmarks.from_case[0] == pytest.approx(from_case, abs=0.02)
    assert not self_intersecting_faces(deformed).any()
    grid_points = Grid.around(template.mesh.points, 6.0, 10.0).points().reshape(-1, 3)
    assert np.linalg.det(jacobians(deformation, grid_points)).min() > 0


def test_landmarks_follow_a_known_warp(template):
    def warp(points):
        return points * [1.15, 0.9, 1.05] + 3 * np.sin(points[:, [2, 0, 1]] / 30) + [30, 0, -20]

    target = samples_of_mesh(bean(0).with_points(warp(bean(0).points)))
    landmarks = register_template(template, target)(template.mesh.points)
    assert np.linalg.norm(landmarks - warp(template.mesh.points), axis=1).mean() < 1.0


def test_landmarks_beyond_the_scans_border_are_extrapolated_and_not_observed(template):
    on_whole = register_template(template, samples_of_image(bean_image(1)))(template.mesh.points)
    cropped = bean_image(1)[:, :, 21:]
    border_height = cropped.GetOrigin()[2]
    target = samples_of_image(cropped)

    on_cropped = propagate_landmarks(template, register_template(template, target), target)

    assert not on_cropped.observed[on_whole[:, 2] < border_height - 5].any()
    assert on_cropped.observed[on_whole[:, 2] > border_height + 7].all()
    assert on_cropped.points[:, 2].min() < border_height - 10
    assert np.linalg.norm(on_cropped.points - on_whole, axis=1)[on_cropped.observed].mean() < 2.0


@pytest.mark.parametrize("seed", range(4))
def test_a_shape_is_registered_in_any_orientation(template, seed):
    rotation = Affine(Rotation.random(random_state=seed).as_matrix(), np.zeros(3))
    target = samples_of_mesh(bean(seed + 1)).rotated(rotation)
    deformation = register_template(template, target, find_orientation(template.samples, target))
    pose = fit_pose(template.mesh.points, deformation(template.mesh.points))
    assert pose.matrix == pytest.approx(rotation.matrix, abs=0.15)


@pytest.mark.parametrize("axis", range(3))
def test_a_tilt_that_the_orientation_leaves_does_not_move_the_landmarks(template, axis):
    tilt = Affine(Rotation.from_rotvec(np.radians(20) * np.eye(3)[axis]).as_matrix(), np.zeros(3))
    target = samples_of_mesh(bean(2))
    upright = register_template(template, target)(template.mesh.points)
    tilted = register_template(template, target.rotated(tilt))(template.mesh.points)
    assert np.linalg.norm(tilted - tilt(upright), axis=1).mean() < 0.15


def test_a_mirror_image_is_distinguished_from_its_original(template):
    original = samples_of_mesh(bean(1))
    assert is_mirrored(find_orientation(template.samples, original.rotated(MIRROR)))
    assert np.array_equal(find_orientation(template.samples, original).matrix, np.eye(3))


def test_a_thin_tunnel_is_closed_but_the_hole_of_a_torus_stays():
    image = bean_image(0, (1.0, 1.0, 1.0))
    image[:, 56:60, 56:60] = 0
    with_tunnel = surface_of_image(image).mesh
    assert with_tunnel.handles == 1
    assert remove_false_handles(with_tunnel).is_sphere
    assert remove_false_handles(torus()).handles == 1


def test_a_symmetric_organ_that_leans_the_other_way_is_not_taken_for_a_mirror_image():
    def sheared_symmetric_bean(seed, shear):
        directions = unit_vectors(bean(seed).points - bean_centre(seed))
        directions_on_one_side = np.column_stack([np.abs(directions[:, 0]), directions[:, 1:]])
        points = directions * bean_radius(directions_on_one_side, seed)[:, None]
        points[:, 0] += shear * points[:, 2]
        return samples_of_mesh(bean(seed).with_points(points))

    assert not is_mirrored(find_orientation(sheared_symmetric_bean(0, 0.14), sheared_symmetric_bean(1, -0.14)))


def test_a_real_lobe_of_unusual_proportions_is_not_rotated(data):
    def middle_lobe(path):
        surface = surface_of_image(sitk.ReadImage(path) == 5)
        return SurfaceSamples.from_surfaces([surface], 4000).subsampled(400)

    paths = sorted(data.glob("lidc_lobe_masks/*.nrrd"))
    assert np.array_equal(find_orientation(middle_lobe(paths[0]), middle_lobe(paths[6])).matrix, np.eye(3))


def test_the_atlas_does_not_depend_on_its_seed():
    def map_to_list(function, items):
        return [function(item) for item in items]

    targets = [samples_of_mesh(bean(seed)) for seed in range(4)]
    first_atlas = mean_atlas([bean(0)], targets, 500, map_to_list)
    second_atlas = mean_atlas([bean(3)], targets, 500, map_to_list)
    aligned_second_seed = fit_pose(bean(3).points, bean(0).points)(bean(3).points)
    distance_between_seeds = mean_distance(bean(0), aligned_second_seed)
    assert mean_distance(first_atlas.mesh, second_atlas.mesh.points) < 0.2 * distance_between_seeds
