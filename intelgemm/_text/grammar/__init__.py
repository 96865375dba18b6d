"""From JSON Schemas to grammars for llguidance, which says what tokens may come next."""
