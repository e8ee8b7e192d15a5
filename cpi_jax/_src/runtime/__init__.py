"""Policies in NumPy alone. Tests on environments run this code, and exported files hold it."""
