"""The operator's deciding code, driven by a virtual clock and a model of a cloud."""
