"""What a checkpoint says about its tokens, as the JSON files that transformers keeps. It encodes no text."""
