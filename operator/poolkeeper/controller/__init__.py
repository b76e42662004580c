"""The controller: a table that owns every job, and a reconcile loop for each pool."""
