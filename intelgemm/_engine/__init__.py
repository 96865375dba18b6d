"""The one loop that generates: tokens in, and events out."""
