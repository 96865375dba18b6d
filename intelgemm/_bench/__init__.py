"""Measuring: the roofline probe, cold timing, and what is made of them."""
