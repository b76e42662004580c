"""The two resources, as the one source of the CRDs and the field reference."""
