"""How each family of models writes its reasoning and its tool calls. Its template shows which way."""
