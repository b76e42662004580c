"""The backends, which run tasks on a cloud, a cluster or the operator's own machine. Start with `protocol.py`."""
