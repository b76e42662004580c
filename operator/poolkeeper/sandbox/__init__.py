"""A real control plane and wire-level emulators of both clouds, on loopback."""
