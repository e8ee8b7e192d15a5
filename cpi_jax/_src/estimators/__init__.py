"""Monte Carlo estimates with intervals, for users."""
