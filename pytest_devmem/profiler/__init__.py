"""Profiler sessions, op metrics, and their export."""
