"""The `kvconnector` command."""
