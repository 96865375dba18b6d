"""The drafters, which guess at the next tokens of answers, and the estimates that say how far to go."""
