"""Plumbing: files, YAML, downloads, the console, errors, devices, threads and timing."""
