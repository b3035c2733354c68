"""Legato: LLM inference whose whole decode loop is one persistent GPU kernel."""
