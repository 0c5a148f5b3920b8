"""The one Model, and the ways to learn it."""
