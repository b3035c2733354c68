"""Runs a graph one node at a time: all of prefill, and decoding where there is no persistent kernel."""
