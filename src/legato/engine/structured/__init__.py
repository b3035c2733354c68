"""Structured output: schemas and grammars, which say what a reply may be."""
