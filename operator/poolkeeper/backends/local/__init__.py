"""Processes beside the operator."""
