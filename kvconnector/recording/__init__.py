"""Records requests: in a trace file for `kvconnector replay`, and as a sample for `kvconnector stats`."""
