"""The roofline page, drawn from the stored data alone."""
