"""The baseline: its file, what it keeps of a test, and how a later run is compared with it."""
