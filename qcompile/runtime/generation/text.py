"""A checkpoint's tokenizer and chat template, which need neither torch nor transformers."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from qcompile.errors import InputError

_MOST_CHARACTERS = 1 << 24  # that a template may give


def stored(tokenizer: Any) -> str:
    """Of one of transformers' tokenizers, as an artifact holds it."""
    template = tokenizer.chat_template
    described = {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "template": template.get("default") if isinstance(template, dict) else template,
        "names": tokenizer.special_tokens_map,
    }
    return base64.urlsafe_b64encode(zlib.compress(json.dumps(described).encode(), 3)).decode()


class Tokenizer:
    """Turns text into a decoder's tokens, and back."""

    def __init__(self, text: str) -> None:
        import tokenizers

        self._described = json.loads(zlib.decompress(base64.urlsafe_b64decode(text)))
        self._backend = tokenizers.Tokenizer.from_str(self._described.pop("tokenizer"))
        self._backend.no_truncation()
        self._backend.no_padding()

    @property
    def has_chat_template(self) -> bool:
        return bool(self._described["template"])

    def encode(self, text: str) -> list[int]:
        """With any token that the model expects first."""
        return self._tokens(text, add_special_tokens=True)

    def chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The prompt for the next answer. A message has a `role` and a `content`."""
        if not self.has_chat_template:
            raise InputError("the checkpoint has no chat template")
        given = self._described["names"] | {"messages": messages, "add_generation_prompt": True}
        pieces, count = [], 0
        try:
            for piece in self._template.generate(given | variables):
                pieces.append(piece)
                if (count := count + len(piece)) > _MOST_CHARACTERS:
                    _refuse(f"it gives more than {_MOST_CHARACTERS:,} characters")
        except ImportError:
            raise
        except Exception as error:  # a template can raise anything
            raise InputError(f"the checkpoint's chat template failed: {error}") from None
        return self._tokens("".join(pieces), add_special_tokens=False)

    def decode(self, tokens: Iterable[int]) -> str:
        """Without special tokens, such as the end of a turn."""
        return self._backend.decode(list(map(int, tokens)))

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text in pieces, each as soon as its characters are whole.

        `after` is the text that the tokens go on from, which decides whether a space comes first.
        """
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(list(map(int, after)), skip_special_tokens=True)
        return filter(None, (stream.step(self._backend, int(token)) for token in tokens))

    def _tokens(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except (AttributeError, UnicodeError):
            raise InputError(f"{text!r:.60} is not text in UTF-8") from None
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    @cached_property
    def _template(self) -> Any:
        from jinja2 import ext, sandbox

        class Generation(ext.Extension):
            """Marks the assistant's part, for training."""

            tags = {"generation"}  # noqa: RUF012

            def parse(self, parser: Any) -> Any:
                next(parser.stream)
                return parser.parse_statements(["name:endgeneration"], drop_needle=True)

        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
        )
        environment.filters["tojson"] = lambda x, **more: json.dumps(
            x, **{"ensure_ascii": False} | more
        )
        environment.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        return environment.from_string(self._described["template"])


def _refuse(message: str) -> NoReturn:
    raise InputError(message)
