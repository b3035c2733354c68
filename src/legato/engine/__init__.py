"""Requests, scheduling, the cache, and text in and out."""
