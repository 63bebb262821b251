"""Showing a run: live progress, plots, the HTML report and experiment trackers."""
