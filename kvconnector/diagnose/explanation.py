"""Gathers the answer of `kvconnector explain`: a model's scopes, how they differ, and how far a prompt is stored."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvconnector.diagnose import differences, engines, prompts, scope_names
from kvconnector.diagnose.differences import Difference
from kvconnector.diagnose.models import Model
from kvconnector.diagnose.reach import Reach, Search, why_underivable
from kvconnector.diagnose.stores import Coverage, Store, open_stores
from kvconnector.engine import RequestOptions
from kvconnector.keys.scope import Scope
from kvconnector.settings import Settings

_NO_PLUGIN = (
    "No installed engine plugin stored these blocks, so the keys were taken to come from Prefix.from_tokens. "
    "Blocks that a program or a backend stored under hashes of its own cannot be found from a prompt."
)


@dataclass(frozen=True)
class Finding:
    """What is known about one scope.

    `obstacles` would keep an engine with the present settings and files from using it. `reach` is None if no prompt was
    given.
    """

    scope: Scope
    obstacles: list[Difference]
    reach: Reach | None
    notes: list[str]

    @property
    def stored_tokens(self) -> int:
        return (self.reach.stored_tokens or 0) if self.reach else 0

    def as_json(self) -> dict[str, Any]:
        return scope_names.identity(self.scope) | {
            "differences": [dataclasses.asdict(difference) for difference in self.obstacles],
            "prefix": self.reach and dataclasses.asdict(self.reach),
            "notes": self.notes,
        }


@dataclass(frozen=True)
class Explanation:
    """The whole answer. `findings` starts with the scope that an engine started here would most likely use.

    `prompt_tokens` is None unless a prompt was searched for. `stored` lists every scope that the stores know of, and
    `from_catalog` names the backends whose list may be incomplete.
    """

    prompt_tokens: int | None
    findings: list[Finding]
    comparisons: list[dict[str, Any]]
    stored: list[Scope]
    coverage: Coverage
    from_catalog: list[str]

    @property
    def spans_several_scopes(self) -> bool:
        """Whether the first finding is only one shard or cache group of its engine's cache."""
        return any(len(_one_of_each_engine([self.findings[0].scope, other.scope])) == 1 for other in self.findings[1:])

    def as_json(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "identities": [finding.as_json() for finding in self.findings],
            "comparisons": self.comparisons,
            "from_catalog": self.from_catalog,
            **self.coverage.as_json(),
        }


def request_options(salt: str | None, extra_key: str | None, lora: str | None) -> RequestOptions:
    """Read the flags that describe a request. `lora` is PATH or NAME=PATH. Raises `ValueError` if it has no path."""
    name = None
    if lora is not None and "=" in lora and not os.path.isdir(os.path.expanduser(lora)):
        name, lora = lora.split("=", 1)
    if lora is not None and not lora.strip():
        raise ValueError("--lora names no adapter: use its folder or Hub id, with or without NAME= before it")
    return RequestOptions(salt=salt or None, extra_key=extra_key or None, lora_path=lora, lora_name=name or None)


def explain(
    names: Sequence[str], prompt: str | prompts.Tokens | None, chat: bool, request: RequestOptions, settings: Settings
) -> Explanation:
    """Find the scopes of the one or two models in `names`, search each for `prompt`, and compare them.

    With `chat`, a text goes through the model's chat template. Raises `ValueError` for a name, prompt or adapter that
    cannot be used, and `OSError` if no backend can answer.
    """
    if prompt is None and request.lora_path is not None:
        raise ValueError("--lora needs a prompt: use it with --prompt, --prompt-file or --token-ids")
    models, coverage = [Model(name, settings) for name in names], Coverage()
    with open_stores(settings) as stores:
        stored = stored_scopes(stores, coverage)
        from_catalog = [store.name for store in stores if store.name not in coverage.reasons and store.uses_catalog]
        found = [model.among(stored) for model in models]
        for model, scopes in zip(models, found, strict=True):
            if len(models) > 1 and not scopes:
                raise ValueError(f"nothing is stored for {model.name!r}: use what `kvconnector stats` shows")
        owners = {scope: model for model, scopes in zip(models, found, strict=True) for scope in scopes}
        if isinstance(prompt, str):
            is_needed = not all(why_underivable(scope, request) for scope in owners)
            prompt = tokenize(prompt, models[0], found[0], chat) if is_needed else prompts.Tokens([])
        search = prompt and Search(prompt, request, stores, settings, coverage)
        reaches = {scope: search.reach(scope) for scope in owners} if search else {}
    findings = [_finding(scope, model, reaches.get(scope), request) for scope, model in owners.items()]
    findings.sort(key=lambda finding: (len(finding.obstacles), -finding.stored_tokens))
    was_searched = any(reach.stored_tokens is not None for reach in reaches.values())
    comparisons = [_compare(*pair) for pair in _pairs([finding.scope for finding in findings], found)]
    prompt_tokens = len(prompt.ids) if prompt and was_searched else None
    return Explanation(prompt_tokens, findings, comparisons, stored, coverage, from_catalog)


def stored_scopes(stores: Sequence[Store], coverage: Coverage) -> list[Scope]:
    scopes: set[Scope] = set()
    for store in stores:
        with coverage.asking(store):
            scopes |= store.scopes()
    coverage.require_any(stores)
    return sorted(scopes, key=scope_names.order)


def tokenize(text: str, model: Model, scopes: list[Scope], chat: bool) -> prompts.Tokens:
    by_id = [scope for scope in scopes if scope_names.id_of(scope) == model.name]
    if by_id and not by_id[0].model.name:
        raise ValueError(f"the identity {model.name} names no model whose tokenizer could be used: use --token-ids")
    source = Model(by_id[0].model.name, model.settings) if by_id else model
    # Prefer the copy on this machine: it is the one that the engine used, and it needs no network.
    is_local = source.folder and (source.folder / "tokenizer_config.json").exists()
    return prompts.tokenize(text, str(source.folder) if is_local else source.name, chat)


def _finding(scope: Scope, model: Model, reach: Reach | None, request: RequestOptions) -> Finding:
    notes = engines.notes(scope, request)
    if reach and reach.stored_tokens == 0 and reach.reason != "too_short" and engines.engine_of(scope) is None:
        notes.append(_NO_PLUGIN)
    return Finding(scope, model.differences(scope), reach, notes)


def _pairs(ranked: list[Scope], found: Sequence[list[Scope]]) -> list[tuple[Scope, Scope]]:
    """Choose the scopes to compare, as (there, here).

    `here` is the best scope of the last model named. It is paired with one scope of each other engine configuration
    of the first model, where possible with the same cache group and shard.
    """
    first, last = set(found[0]), set(found[-1])
    here = next((scope for scope in ranked if scope in last), None)
    if here is None:
        return []
    candidates = [scope for scope in ranked if scope in first]
    candidates.sort(
        key=lambda scope: (scope.layout.group != here.layout.group, scope.layout.shard != here.layout.shard)
    )
    chosen = _one_of_each_engine([here, *candidates])[1:] if len(found) == 1 else _one_of_each_engine(candidates)
    return [(there, here) for there in chosen]


def _one_of_each_engine(scopes: Sequence[Scope]) -> list[Scope]:
    """Leave out each scope that looks like another shard or cache group of the same engine as an earlier one."""
    groups: dict[object, str] = {}
    chosen: dict[object, Scope] = {}
    for scope in scopes:
        model = scope.namespace, scope.model, scope.weights_version
        if groups.setdefault(model, scope.layout.group) == scope.layout.group:
            chosen.setdefault((model, dataclasses.replace(scope.layout, shard="")), scope)
    return list(chosen.values())


def _compare(there: Scope, here: Scope) -> dict[str, Any]:
    found = differences.between(there, here)
    return {
        "there": scope_names.id_of(there),
        "here": scope_names.id_of(here),
        "differences": [dataclasses.asdict(difference) for difference in found],
        "explanation": differences.sentence(found),
    }
