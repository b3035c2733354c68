"""The HTTP server. Its packages are imported only once `legato serve` runs."""
