"""The prompt that goes before each text to embed: the request's, the server's or the model's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from graphrt.serve.fields import Fields, Text
from graphrt.serve.limits import LONGEST_PROMPT
from graphrt.serve.replies import Refusal, quoted
from graphrt.tasks.embedding import choose_prompt
from graphrt.tasks.usage import Usage

# What checkpoints and clients call the two sides of a search, in the order that they are tried.
_SIDES = (("query", "search_query"), ("document", "passage", "corpus", "search_document"))


@dataclass(frozen=True)
class EmbeddingDefaults:
    """From the command line. None leaves the choice to the checkpoint."""

    pooling: str | None = None
    prompt: str | None = None
    prompt_name: str | None = None


class Prompted(Fields):
    prompt: Annotated[str, Field(max_length=LONGEST_PROMPT)] | None = Field(
        default=None, description="Put before each text, in place of the default prompt."
    )
    prompt_name: Text | None = Field(default=None, description="One of the checkpoint's prompts.")
    input_type: Text | None = Field(
        default=None, description="query or document: picks that prompt."
    )

    def prefix(self, usage: Usage, defaults: EmbeddingDefaults) -> str:
        if sum(x is not None for x in (self.prompt, self.prompt_name, self.input_type)) > 1:
            raise Refusal("give only one of prompt, prompt_name and input_type")
        if self.input_type is not None:
            return _prompt_for(self.input_type, usage)
        if self.prompt is None and self.prompt_name is None:
            return choose_prompt(usage, defaults.prompt, defaults.prompt_name)
        return choose_prompt(usage, self.prompt, self.prompt_name)


def _prompt_for(input_type: str, usage: Usage) -> str:
    # Every checkpoint has blank ones, even those such as E5 that need a prefix and do not say so.
    prompts = {name: prompt for name, prompt in usage.prompts.items() if prompt}
    side = next((names for names in _SIDES if input_type in names), ())
    for name in (input_type, *side):
        if name in prompts:
            return prompts[name]
    # Many models have a prompt only for queries, and take documents as they are.
    if side and any(name in prompts for names in _SIDES for name in names):
        return ""
    raise Refusal(
        f"input_type: the model declares no prompt for {quoted(input_type)} (it has "
        f"{', '.join(prompts) or 'none'}); leave it out, or send the prefix itself as prompt",
        param="input_type",
    )
