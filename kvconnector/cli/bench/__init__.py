"""The measurements of `kvconnector bench`. Each is a ratio to a baseline that is timed in the same run."""
