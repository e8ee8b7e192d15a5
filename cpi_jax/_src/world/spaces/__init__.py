"""The kinds of action. No other code in the core asks which kind it has."""
