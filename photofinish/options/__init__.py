"""One grammar of options, shared by the command line, sweep files and the Python API."""
