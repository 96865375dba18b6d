"""The `intelgemm` command, with its measurements and its report."""
