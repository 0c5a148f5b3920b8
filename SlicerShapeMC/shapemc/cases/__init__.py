"""From a user's files to checked cases in correspondence."""
