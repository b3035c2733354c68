"""What a model computes: its spec, and the graph that everything else loops over. Pure Python."""
