"""What differs by operating system: paths, the endpoint, files and child processes."""
