"""Timing beside the read ceiling and other engines."""
