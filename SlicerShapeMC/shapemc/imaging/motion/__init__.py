"""Breathing motion: the field between two phases, and fields carried between patients and the atlas."""
