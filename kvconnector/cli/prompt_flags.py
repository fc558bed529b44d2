"""The arguments by which `explain`, `pin` and `unpin` take a prompt."""

from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(help="A model's folder or Hub id, or a model or identity in `stats`.")]
Prompt = Annotated[str | None, typer.Option(help="The prompt's text.")]
PromptFile = Annotated[str | None, typer.Option(help="A file with the text, or - for standard input.")]
TokenIds = Annotated[str | None, typer.Option(help="The prompt as 1,2,3, or - for standard input.")]
Chat = Annotated[
    bool, typer.Option("--chat", help="Apply the chat template to the text, or to a JSON list of messages.")
]
Salt = Annotated[str | None, typer.Option(help="The request's cache salt.")]
ExtraKey = Annotated[str | None, typer.Option(help="The request's extra_key in SGLang.")]
Lora = Annotated[
    str | None, typer.Option(help="The request's LoRA adapter as the server was given it: PATH or NAME=PATH.")
]
