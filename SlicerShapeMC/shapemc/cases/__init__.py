"""From a user's files to a cohort: cases that are read, checked, and brought into correspondence.

This is how one CT becomes one row of the cohort. `shapemc.workflows.build` runs the steps in this order.

1. `sources.find_cases` lists the files that the user points at, and names each one. This gives a `CaseSource`.
2. `reader.read_case` reads the source into a `Case`. For a CT, `structures.find_masks` segments the lungs and picks
   the voxels of each selected structure. Each mask is contoured to a dense surface, in the CT's own LPS mm.
3. `cached_case.cache_case` stores those surfaces on disk, so that a large cohort fits in memory and a stopped build
   can resume. What stays in memory is a `CachedCase`: the key of the surfaces, and a small summary of them.
4. `validation.read_and_check_cases` runs steps 2 and 3 for all cases, and then compares the summaries. It chooses
   the most typical case, and finds each case's orientation. It refuses wrong units and mirror images, cases that the
   others do not explain (`outliers`), one patient twice (`repeats`), and lungs that are not whole (`lung_checks`).
5. `correspondence.establish_correspondence` averages up to 20 of the cases into an atlas, which is a mesh with the
   wanted number of points.
   A `CaseRegistration` deforms the atlas onto one case's surfaces. The atlas's points, moved by that
   deformation, are the case's landmarks, and they are its row of `Cohort.shapes`. Landmarks that the scan does not
   show are false in `Cohort.observed`.
6. `quality.review_cohort` searches each case for segmentation faults. Where ShapeMC segmented a CT itself, the
   landmarks on a fault become unobserved too. It also makes the case's row of the quality table.

The model is then learned from the cohort, and `build_folder.write_build` writes the results.

Label maps and meshes take the same path without the segmentation. Point sets are already in correspondence, so they
skip the registration. Fitting, correcting and motion read their cases with the same `read_case`.

The other modules read special inputs (`contours`, `curves`, `placeholders`, `covariates`), or keep and write results
(`cache`, `result_files`, `anonymity`, `case_views`, `score_tables`, `evaluation_files`).
"""
