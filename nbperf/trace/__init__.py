"""The event table, its readers and writers, and what can be learned from it."""
