apiVersion: v2
name: poolkeeper
description: Finishes array jobs on preemptible Azure Batch, Google Batch and local compute
type: application
# `make generate` copies both versions from pyproject.toml.
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [batch, spot, autoscaling, azure, google]
