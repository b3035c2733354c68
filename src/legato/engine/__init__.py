"""Requests, KV pages, and text in and out."""
