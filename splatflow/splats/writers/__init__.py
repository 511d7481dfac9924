"""One writer per format. Each runs a job and commits its output."""
