"""Images and masks, the surfaces of masks, lung segmentation, and a synthetic chest CT."""
