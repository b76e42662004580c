"""Decides how many nodes each pool needs and how many slots each job gets, from observations. It does no I/O."""
