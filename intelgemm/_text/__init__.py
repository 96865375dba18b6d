"""Text in and text out: tokenizers, chat templates, tool calls and schemas, around the engine."""
