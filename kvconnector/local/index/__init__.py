"""The SQLite index that each tier of the `local` backend keeps."""
