"""Turning a page of blocks into text or HTML."""
