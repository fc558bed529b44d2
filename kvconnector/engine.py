"""What an engine plugin needs besides `connect`: to describe its keys, inform a router, log and trace."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from kvconnector.keys.prefix import Prefix
from kvconnector.keys.scope import Scope
from kvconnector.recording.request_trace import RequestTrace
from kvconnector.telemetry.engine_log import log_through

__all__ = ["Change", "KeyRule", "KeyScheme", "RequestOptions", "RequestTrace", "log_through"]


@dataclass(frozen=True)
class Change:
    """Consecutive blocks that a `Watch` has seen one tier gain on every shard, or lose on any."""

    tier: str
    """`dram` or `disk`."""
    is_stored: bool
    names: Sequence[Hashable]
    """The blocks' names, as given to `Watch.follow`."""
    parent: Hashable | None
    """The name of the block before them, or None at the start of a chain."""
    details: Any
    """What `describe` returned for some blocks that include these."""
    offset: int
    """How many of those blocks come before these."""


@dataclass(frozen=True, kw_only=True)
class RequestOptions:
    """What a user has told `kvconnector explain` about a request, besides its tokens. None stands for not given."""

    salt: str | None = None
    """The request's cache salt."""
    extra_key: str | None = None
    """A second text that separates requests, in an engine that has one."""
    lora_path: str | None = None
    """The folder or Hub id of the request's LoRA adapter, exactly as the user wrote it."""
    lora_name: str | None = None
    """The name under which the engine serves that adapter."""


@dataclass(frozen=True)
class KeyRule:
    """One way in which a plugin may have turned a request's tokens into keys."""

    prefix: Callable[[Sequence[int], int], Prefix]
    """Takes token ids and a block size, and returns the `Prefix` that the plugin would pass to its connector."""
    lookahead: int = 0
    """How many tokens after a block's end its key depends on, as it does with an EAGLE draft model."""
    window: int | None = None
    """How many tokens before the end of a hit the cache group needs, if the layout's `window` does not say."""


class KeyScheme:
    """Describes one engine plugin's keys. Name a subclass in the entry point group `kvconnector.engines`.

    The commands construct it without arguments, also where the engine is not installed, so its module must not import
    the engine. The methods of this base class describe a program that calls `Prefix.from_tokens` with only a salt.
    """

    distributions: Sequence[str] = ()
    """The distributions that the engine may be installed from. `kvconnector doctor` shows the first one's version."""

    def wrote(self, scope: Scope) -> bool:
        """Return whether this plugin stored the blocks of `scope`. The other methods are called only if it did."""
        return False

    def rules(self, scope: Scope, request: RequestOptions) -> Sequence[KeyRule]:
        """Return the ways in which the plugin may have made the keys of `request` in `scope`, the likeliest first.

        Return several if the keys depend on an option that `scope` does not record: `explain` uses the first that finds
        a block. Raise `NotImplementedError` with the reason if the keys cannot be derived from a prompt, and
        `ConfigError` if `request` is at fault, such as for an adapter that cannot be read.
        """
        if request.lora_path is not None:
            raise NotImplementedError("it is not known how the program that stored these blocks names an adapter")
        return [KeyRule(lambda token_ids, block_size: Prefix.from_tokens(token_ids, block_size, salt=request.salt))]

    def checkpoint_config(self, scope: Scope) -> str | None:
        """Return the `config` that `ModelIdentity.from_pretrained` gave the plugin, which may have wrapped it.

        `explain` compares it with the model's files as they are now. Return None if the model was not identified by
        its files.
        """
        return scope.model.config

    def notes(self, scope: Scope, request: RequestOptions) -> Sequence[str]:
        """Return sentences for `explain` to print under its answer for `scope`, such as what it had to assume."""
        return ()
