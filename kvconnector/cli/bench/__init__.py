"""The measurements behind `kvconnector bench`, each a ratio to a limit timed in the same run."""
