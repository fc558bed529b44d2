"""Estimates the DRAM hit rate at other capacities for `kvconnector stats`, from the store's sample of requests."""
