"""Pure functions that turn measurements into verdicts, and verdicts into words."""
