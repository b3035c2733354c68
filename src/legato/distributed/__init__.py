"""The ranks of a split model, and how they reach one another."""
