"""OpenAI's dialects: chat completions and text completions."""
