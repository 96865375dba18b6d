"""How each tensor is held: one recipe, and balancing, rounding and packing by it."""
