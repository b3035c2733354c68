"""The decode kernel's own source, run and checked on the CPU."""
