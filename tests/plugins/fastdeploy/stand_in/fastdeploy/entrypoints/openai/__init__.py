"""Holds the launcher of several servers, under the name that it has in FastDeploy."""
