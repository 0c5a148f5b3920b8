"""Laying a model on a new case, and finding where the case departs from it."""
