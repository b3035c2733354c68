"""The reference comparison, the stress run and the trace."""
