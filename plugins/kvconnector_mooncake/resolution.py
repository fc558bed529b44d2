"""Works out the value in force of each Mooncake setting for one process, and which settings have no effect."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kvconnector import ConfigError
from kvconnector.settings import Settings
from kvconnector_mooncake import names, this_host, values
from kvconnector_mooncake.sources import Given, Sources

if TYPE_CHECKING:
    from kvconnector.settings import EngineInfo

_NO_MASTER = "add master_server_address, or set MOONCAKE_MASTER"


class Resolution:
    """`values` has the settings that were given or that the engine has a default for, and `chosen` what gave them."""

    def __init__(self, core: Settings, engine: "EngineInfo | None") -> None:
        self._engine = engine
        self.sources = Sources(core.env_file, engine.name if engine else None, engine.extra_config if engine else {})
        self.chosen: dict[str, Given] = {}
        for field, setting in names.SETTINGS.items():
            if given := next((each for each in self.sources.candidates(setting) if self._applies(each)), None):
                self.chosen[field] = given
        if core.rank is not None:
            self.chosen.pop("rank", None)
        self._parsed = {
            field: given.parse(names.SETTINGS[field]) for field, given in self.chosen.items() if not given.is_blank
        }
        self._check_master()
        self.values: dict[str, Any] = {"rank": core.rank} | self._parsed
        self.values |= {"devices": self._devices(), "global_segment_size": self._segment_size()}

    @property
    def engine(self) -> str | None:
        """The engine whose rules are in force, which they are if its own connector would start with these settings."""
        return self._engine.name if self._engine and self.sources.engines_own else None

    def unused(self) -> Iterator[str]:
        """Describe each key and variable that has no effect."""
        rules, settings = self.sources.rules, self._settings_here()
        known = {*names.SATISFIED_KEYS, *(key for setting in settings.values() for key in setting.keys)}
        for given in (*self.sources.extra.values(), *self.sources.file.values()):
            is_idle = given.is_blank or (given.name in names.SWITCH_KEYS and values.is_off(given.value))
            if given.name not in known and not is_idle:
                yield _label(given)
        for name in rules.unused if rules else ():
            if name in self.sources.variables and not values.is_off(self.sources.variables[name].value):
                yield name
        if "devices" in self._parsed and self._parsed["devices"] is None:
            yield f"{_label(self.chosen['devices'])} (a map of NICs must be JSON, with quotes round the ranks)"
        if rules and self.engine:
            for field, setting in settings.items():
                for given in self.sources.all_for(setting):
                    if field != "rank" and self._is_overruled(field, given):
                        yield f"{_label(given)} ({rules.title}'s own connector ignores it too)"

    def _settings_here(self) -> dict[str, names.Setting]:
        engine = self._engine.name if self._engine else None
        return {field: setting for field, setting in names.SETTINGS.items() if setting.only_in in (None, engine)}

    def _is_overruled(self, field: str, given: Given) -> bool:
        """Return whether `given` asks for another value than the one in force, and not because a better one is meant.

        A source that the engine ranks below another, such as one host name for every machine, is there on purpose.
        """
        if given == self.chosen.get(field) or given in self.sources.engines_own:
            return False
        with suppress(ConfigError):
            asked = given.parse(names.SETTINGS[field])
            is_default = asked is False or asked == () or (field, asked) == ("tenant_id", "default")
            return bool(asked != self._parsed[field]) if field in self._parsed else not is_default
        return True

    def _applies(self, given: Given) -> bool:
        """vLLM ignores the file's `local_hostname`, so a file that works there may name any machine, or localhost."""
        if self.engine == "vllm" and given.name == "local_hostname":
            with suppress(ValueError):
                return this_host.is_named_by(values.parse_host(given.value))
            return False
        return True

    def _is_engines(self, field: str) -> bool:
        return self.chosen.get(field) in self.sources.engines_own

    def _check_master(self) -> None:
        if "master" in self._parsed:
            return
        sources = self.sources
        client = sources.extra.get("client_server_address") or sources.file.get("client_server_address")
        if client := client or (sources.variables.get("MOONCAKE_CLIENT") if sources.rules else None):
            subject = f"{client.where}, whose {client.name}" if client.where else client.name
            raise ConfigError(
                f"{subject} leads only to a mooncake_client, but kvconnector joins the cluster itself: {_NO_MASTER}, "
                "with the metadata server and the protocol that mooncake_client was given"
            )
        if sources.file_variable:
            other = "is for Mooncake's point-to-point transfer engine and " if "prefill_url" in sources.file else ""
            path = sources.variables[sources.file_variable].value
            raise ConfigError(f"{sources.file_variable} names {path!r}, which {other}names no master: {_NO_MASTER}")

    def _devices(self) -> tuple[str, ...] | None:
        """Return this process's NICs. vLLM and SGLang give a list to every rank, and FastDeploy deals it out."""
        nics, is_engines = self._parsed.get("devices"), self._is_engines("devices")
        rank = self._engine.rank if self._engine and (is_engines or isinstance(nics, dict)) else self.values["rank"]
        rank = -1 if rank is None else rank
        if isinstance(nics, dict):
            every = tuple(dict.fromkeys(name for listed in nics.values() for name in listed))
            return tuple(nics.get(str(rank), ())) if rank >= 0 else every
        if nics and rank >= 0 and (self.engine == "fastdeploy" or not is_engines):
            return (nics[rank % len(nics)],)
        return nics

    def _segment_size(self) -> int | None:
        """Return the bytes that this worker gives to the pool, or None if that depends on what the pool has."""
        size: int | None = self._parsed.get("global_segment_size")
        if self._parsed.get("standalone") and (size is None or (self._engine and self._engine.name == "sglang")):
            return 0
        if not (self._engine and self.engine) or (size is not None and not self._is_engines("global_segment_size")):
            return size
        size = names.ENGINES[self.engine].segment_size if size is None else size
        return size // self._engine.ranks if self.engine == "sglang" else size


def _label(given: Given) -> str:
    places = {"config_file": " in the file", "extra_config": " in the extra config"}
    return given.name + places.get(given.source, "")
