"""Speculative decoding: where drafts come from, and when checking them pays."""
