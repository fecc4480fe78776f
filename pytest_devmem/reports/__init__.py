"""Reporters, one per format. They only read records."""
