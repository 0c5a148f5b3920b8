"""Running a `Task`: at once, or in a worker. A worker imports `child` and `workspace`, without Slicer."""
