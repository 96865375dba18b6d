"""The HTTP server behind `intelgemm serve`."""
