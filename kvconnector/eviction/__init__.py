"""The eviction policies. They touch no file, so the `local` backend and `kvconnector replay` share them."""
