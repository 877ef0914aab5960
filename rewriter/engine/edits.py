"""Renders edits, reads the tier of each from the helpers that it calls, and picks those that fit into one round."""

from __future__ import annotations

import ast
import collections
import dataclasses
import re
from collections.abc import Iterable

from rewriter.analysis.liveness import assigned_names, local_names
from rewriter.engine.draft import Draft, Splice
from rewriter.engine.rule import Edit
from rewriter.engine.subject import Subject
from rewriter.findings import Tier
from rewriter.runtime.names import is_emulated


@dataclasses.dataclass(frozen=True)
class RenderedEdit:
    edit: Edit | None
    """`None` where the splices only give statements lines of their own, so that the edit can be made next round."""
    splices: list[Splice]
    setup: list[str]
    tier: Tier


def render_edit(subject: Subject, edit: Edit, runtime: str) -> RenderedEdit:
    """Turn an edit into text, in which `runtime` is the name of the runtime."""
    from rewriter.engine.render import Crowded, Renderer  # libcst is slow to import, and many runs edit nothing.

    renderer, draft = Renderer(subject.draft, runtime), subject.draft
    try:
        splices = [renderer.splice(change) for change in edit.changes]
    except Crowded as crowded:
        return RenderedEdit(None, crowded.splices, [], "plain")
    setup = [renderer.block_text(code, "") for code in edit.setup]
    old = _helpers_in((draft.text_between(splice.start, splice.end) for splice in splices), runtime)
    new = _helpers_in([*setup, *(splice.text for splice in splices)], runtime)
    tier: Tier = "helper" if new - old else "plain"
    # Code that an earlier pass has emulated may rest on the helper that an edit takes out.
    if any(map(is_emulated, (new - old) + (old - new))):
        tier = "emulated"
    _, origin = subject.place(edit.at)
    return RenderedEdit(edit, [dataclasses.replace(splice, origin=origin) for splice in splices], setup, tier)


def _helpers_in(texts: Iterable[str], runtime: str) -> collections.Counter[str]:
    return collections.Counter(re.findall(rf"(?<![\w.]){runtime}\.(\w+)", "\n".join(texts)))


def lacks_torch(draft: Draft, rendered: RenderedEdit) -> bool:
    """Return whether the new code names `torch` where the function has yet to import it for itself."""
    if "torch" not in local_names(draft.node):
        return False
    imports = [node for node in draft.node.body if isinstance(node, ast.Import) and "torch" in assigned_names([node])]
    return any(
        "torch." in splice.text and not any(node.lineno < splice.start[0] for node in imports)
        for splice in rendered.splices
    )


def without_overlaps(edits: list[RenderedEdit]) -> list[RenderedEdit]:
    """Return the edits that overlap no earlier one. The others are made in a later round."""
    chosen: list[RenderedEdit] = []
    for rendered in edits:
        if rendered.edit is None:
            return [rendered]
        taken = [splice for earlier in chosen for splice in earlier.splices]
        if not any(a.start <= b.end and b.start <= a.end for a in rendered.splices for b in taken):
            chosen.append(rendered)
    return chosen
