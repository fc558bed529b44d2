"""Follows which blocks of an engine's requests each tier holds, so that the engine can tell a router."""
