"""A ModelSpec and a machine become a Program. Pure Python, no torch."""
