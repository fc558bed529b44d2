"""Provides the `s3` backend, which shares a cache between machines through a bucket."""

from kvconnector_s3.backend import S3Backend

__all__ = ["S3Backend"]
