"""Values, steps and their wiring, from which a network is made that decodes a token in one dispatch."""
