"""The families of models, and the way from a source to a loaded network."""
