"""Cases in, results out. The command line and the Slicer module both call these."""
