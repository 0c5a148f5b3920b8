"""From images to surfaces in correspondence: segmentation, registration and the atlas."""
