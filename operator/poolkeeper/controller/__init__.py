"""One loop a pool: observe, decide, act, report."""
