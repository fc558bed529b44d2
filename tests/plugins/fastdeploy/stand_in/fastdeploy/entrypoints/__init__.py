"""The part of the stand-in that a user starts."""
