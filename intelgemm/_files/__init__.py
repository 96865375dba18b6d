"""Finding and reading tensors: the Hub, safetensors, GGUF and their encodings."""
