"""A strict stand-in for Baidu's SDK, built from how its callers use it. Put the folder above on `sys.path`.

It keeps blocks as files in FAKE_AS_DIR, so that processes share them. FAKE_AS_SHAPE is plain, cuda or config.
"""
