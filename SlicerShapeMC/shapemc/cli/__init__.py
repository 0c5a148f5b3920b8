"""The `shapemc` command."""
