"""What the user asked of `rewriter package`. Imports neither torch nor transformers."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shlex
import unicodedata
from pathlib import Path

from rewriter.engine.options import Options
from rewriter.models import ModelSpec


@dataclasses.dataclass(frozen=True)
class Request:
    spec: ModelSpec
    options: Options
    format: str
    weights: bool
    targets: tuple[str, ...]
    inputs: str | None
    timeout: float

    @property
    def name(self) -> str:
        """Return the model's name as an identifier, which is also safe as the name of a folder or a distribution."""
        path = Path(self.spec.name)
        last = unicodedata.normalize("NFKD", path.resolve().name if path.name in ("", "..") else path.name)
        return "_".join(["traceable", *re.findall("[a-z0-9]+", last.lower()[:80])])

    @property
    def command(self) -> str:
        """Return the command that makes the package again, but for `-o`."""
        spec, options = self.spec, self.options
        words = ["rewriter", "package", f"./{spec.name}" if spec.name.startswith("-") else spec.name]
        words += [word for key, value in spec.overrides.items() for word in ("--config", f"{key}={json.dumps(value)}")]
        values = {
            "--format": "" if self.format == "hub" else self.format,
            "--target": options.target,
            "--only": ",".join(options.only or ()),
            "--skip": ",".join(options.skip),
            "--state": "" if options.state == "keep" else options.state,
            "--inputs": self.inputs,
        }
        words += [word for option, value in values.items() if value for word in (option, value)]
        flags = {"--tiny": spec.tiny, "--trust-remote-code": spec.trust_remote_code, "--unsafe": options.unsafe}
        flags |= {"--plain": options.plain, "--no-weights": not self.weights}
        words += [flag for flag, is_set in flags.items() if is_set]
        return " ".join(map(_shell_word, words))


def _shell_word(word: str) -> str:
    """Quote a word for the shell, on one line."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in os.fsencode(word))
    return f"$'{''.join(escaped)}'"
