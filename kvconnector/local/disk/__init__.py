"""The disk tier: a log of segment files."""
