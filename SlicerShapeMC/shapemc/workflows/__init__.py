"""The public verbs, such as `build`, `fit` and `evaluate`. The command line and the Slicer module both call these."""
