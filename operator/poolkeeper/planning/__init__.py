"""Demand from observations. No I/O."""
