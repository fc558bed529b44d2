#!/usr/bin/env bash
# Installs the system packages that the tests need.
