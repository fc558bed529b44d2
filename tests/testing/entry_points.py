"""Registers backends the way that installing a package would."""


def register(folder, backends):
    """Write the metadata for `backends`, a dict from name to `module:Class`, into a folder that goes on `sys.path`."""
    info = folder / "extra_backends-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extra-backends\nVersion: 1.0\n")
    lines = [f"{name} = {target}" for name, target in backends.items()]
    (info / "entry_points.txt").write_text("\n".join(["[kvconnector.backends]", *lines]))
