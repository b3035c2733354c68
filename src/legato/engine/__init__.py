"""Requests, scheduling, KV pages, and text in and out."""
