"""Lists everything that a user's program can depend on, one fact a line. Run it to print the list."""

import dataclasses
import enum
import importlib
import inspect
import re
from importlib.metadata import distribution

import typer.main
from pydantic import AliasChoices

from kvconnector.backend import StoreMetrics
from kvconnector.cli import app
from kvconnector.settings import EnvSettings, Settings
from kvconnector.telemetry.metrics import Metrics
from kvconnector_mooncake.throwaway import Cluster

MODULES = (
    "kvconnector",
    "kvconnector.backend",
    "kvconnector.engine",
    "kvconnector.keyvalue",
    "kvconnector.settings",
    "kvconnector.testing",
    "kvconnector_fastdeploy",
    "kvconnector_mooncake",
    "kvconnector_transformers",
)
WITH_SETTINGS = (
    "kvconnector.settings",
    "kvconnector_attentionstore.settings",
    "kvconnector_fastdeploy.launch",
    "kvconnector_mooncake.settings",
    "kvconnector_redis.settings",
    "kvconnector_s3.settings",
)
OPERATORS = ("__add__", "__enter__")
# Their constructors are private.
MADE_FOR_THE_USER = (
    "Cluster",
    "Connector",
    "Layout",
    "PagedCache",
    "Prefetch",
    "PrefetchHint",
    "Prefix",
    "Request",
    "Scope",
)


def surface():
    return sorted({*_python(), *_variables(), *_commands(), *_metrics(), *_packaging()})


def _python():
    for name in MODULES:
        module = importlib.import_module(name)
        for exported in module.__all__:
            yield from _describe(f"{name}.{exported}", getattr(module, exported))
    yield from _describe("kvconnector_mooncake.throwaway_cluster()", Cluster)


def _describe(name, value):
    if not inspect.isclass(value):
        yield name + (_parameters(value) if inspect.isroutine(value) else "")
        return
    if name == "kvconnector_mooncake.MooncakeBackend":  # public by its entry point alone
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("kvconnector")]
    yield f"{name}: {next(base for base in value.__mro__ if base not in ours).__name__}"
    if issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name}" for member in value)
        return
    members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    members.update(*(re.findall(r"self\.(\w+)(?:: [^=\n]+)? = ", inspect.getsource(base)) for base in ours))
    if "__init__" in members and value.__name__ not in MADE_FOR_THE_USER:
        yield name + _parameters(value.__init__)
    if dataclasses.is_dataclass(value) and value.__name__ not in MADE_FOR_THE_USER:
        yield name + _parameters(value)
    for member in members:
        if member in OPERATORS or not member.startswith(("_", "model_", "settings_", "test_")):
            found = getattr(value, member, None)
            is_call = inspect.isfunction(found) or inspect.ismethod(found)
            yield f"{name}.{member}{_parameters(found) if is_call else ''}"


def _parameters(function):
    kept = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(kept))


def _variables():
    for module in WITH_SETTINGS:
        importlib.import_module(module)
    for settings in EnvSettings.__subclasses__():
        for name, field in settings.model_fields.items() if settings.__module__ in WITH_SETTINGS else ():
            alias = field.validation_alias or settings.model_config["env_prefix"] + name
            yield from (
                f"variable {one.upper()}" for one in (alias.choices if isinstance(alias, AliasChoices) else [alias])
            )


def _commands():
    main = typer.main.get_command(app)
    for name, command in {"kvconnector": main, **main.commands}.items():
        yield from (f"command {name} {flag}" for parameter in command.params for flag in parameter.opts)


def _metrics():
    for metric in Metrics().registry._collector_to_names:
        if hasattr(metric, "_labelnames"):
            yield f"metric {metric._type} {metric._name}{{{', '.join(metric._labelnames)}}}"
    for family in StoreMetrics(Settings.load(backend="local")).describe():
        labels = [label for label in family.samples[0].labels if label != "le"]
        yield f"metric {family.type} {family.name}{{{', '.join(labels)}}}"


def _packaging():
    installed = distribution("kvconnector")
    points = [point for point in installed.entry_points if point.group != "kvconnector.benchmarks"]
    yield from (f"entry point {point.group} {point.name}" for point in points)
    yield from (f"extra {name}" for name in installed.metadata.get_all("Provides-Extra"))


if __name__ == "__main__":
    print(*surface(), sep="\n")
