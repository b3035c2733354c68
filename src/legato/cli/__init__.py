"""The legato command."""
