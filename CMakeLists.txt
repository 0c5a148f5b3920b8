cmake_minimum_required(VERSION 3.16.3...3.19.7 FATAL_ERROR)

project(ShapeMC)

# The repository has no public address yet. example.invalid stands in for it, here and in Resources/ShapeMC.json.
# The check of the extension index reads these addresses as text, so they must not contain variables.
set(EXTENSION_HOMEPAGE "https://example.invalid/SlicerShapeMC")
set(EXTENSION_CONTRIBUTORS "The ShapeMC project")
set(EXTENSION_CATEGORY "Shape Analysis")
set(EXTENSION_DESCRIPTION "Statistical shape and motion models, of lungs above all, from very few cases.")
set(EXTENSION_ICONURL "https://example.invalid/SlicerShapeMC/Resources/ShapeMC.png")
set(EXTENSION_SCREENSHOTURLS "https://example.invalid/SlicerShapeMC/docs/images/slicer_explore.png")
set(EXTENSION_LICENSE_FILE "${CMAKE_CURRENT_SOURCE_DIR}/LICENSE.txt")
set(EXTENSION_DEPENDS "NA")

find_package(Slicer REQUIRED)
include(${Slicer_USE_FILE})

add_subdirectory(SlicerShapeMC)

include(${Slicer_EXTENSION_GENERATE_CONFIG})
include(${Slicer_EXTENSION_CPACK})
