"""Running long work, either at once or in a worker process.

    task        `Task`, the description of the work
    runner      `JobRunner`, which runs tasks, and `Job`, a task in progress
    worker      the worker process, and how Slicer communicates with it
    workspace   the private temporary folder
    calls       the functions that tasks call where one library function is not enough

The worker process imports the last three, so those must not import Slicer.
"""
