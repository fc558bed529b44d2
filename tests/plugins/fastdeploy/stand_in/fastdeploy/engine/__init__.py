"""The part of the stand-in that starts the other processes."""
