"""Text in and text out: tokenizers, templates, and the scheduler that batches requests."""
