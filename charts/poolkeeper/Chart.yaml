apiVersion: v2
name: poolkeeper
description: Finishes array jobs on preemptible Azure Batch, Google Batch and local compute
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [batch, spot, autoscaling, azure, google]
