"""The Qt panel. Its state lives in the scene, and `Section.refresh` shows it."""
