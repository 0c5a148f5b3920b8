"""Breathing motion: a patient's field, a population's model, and a new patient's predicted motion."""
