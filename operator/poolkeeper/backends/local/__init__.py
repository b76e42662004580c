"""Runs tasks as processes on the operator's own machine."""
