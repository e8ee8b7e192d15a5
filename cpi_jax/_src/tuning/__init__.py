"""Searching a rule's own parameters."""
