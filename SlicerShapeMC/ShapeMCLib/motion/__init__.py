"""Breathing motion in the scene: its cases, its model, and a prediction that moves a patient."""
