"""Tells the commands how the transformers plugin makes keys: from the tokens and the salt, as the base class does."""

from collections.abc import Sequence

from kvconnector.backend import Scope
from kvconnector.engine import KeyRule, KeyScheme, RequestOptions


class TransformersKeyScheme(KeyScheme):
    """Derives the keys of a `CachedModel.generate` call."""

    distributions = ("transformers",)

    def wrote(self, scope: Scope) -> bool:
        return scope.layout.variant.startswith('["transformers"')

    def rules(self, scope: Scope, request: RequestOptions) -> Sequence[KeyRule]:
        if request.lora_path is not None:
            raise NotImplementedError("with transformers an adapter is part of the identity, and --lora does not apply")
        return super().rules(scope, request)

    def checkpoint_config(self, scope: Scope) -> None:
        return None

    def notes(self, scope: Scope, request: RequestOptions) -> list[str]:
        return ["Found by name: transformers identifies the weights in memory, so the files were not compared."]
