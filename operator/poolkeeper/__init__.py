"""A Kubernetes operator that finishes array jobs on preemptible compute."""
