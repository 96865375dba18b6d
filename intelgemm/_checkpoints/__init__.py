"""Reading the checkpoints that people have, a tensor at a time, and writing W8A8 ones."""
