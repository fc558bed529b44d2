"""Provides the `files` backend, which shares a cache between machines through a folder that all of them mount."""

from kvconnector_files.backend import FilesBackend

__all__ = ["FilesBackend"]
