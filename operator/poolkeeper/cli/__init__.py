"""The `poolkeeper` command line. Slow imports are made inside functions, so that --help and completion are quick."""
