"""Proves, from the table alone, that the kernel can run a Program with no race and no deadlock."""
