"""Putting the staged paths for each `{}` and `{NAME}` in the command that `run` is given."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence

from stagecache.client.inputs import NAME
from stagecache.core.errors import invalid

_STRING = re.compile(r'("(?:[^"\\]|\\.)*")', re.DOTALL)
# An object with a key is JSON wherever it stands. An array or a string could as well be part of
# a script, so it must be the whole word, or the whole value of NAME=VALUE.
_JSON_START = re.compile(r'(?P<object>\{\s*")|^(?:[^\s={\["]+=)*\s*(?=[\["])')
_BRACE = re.compile(r"\{")
# A shell's `{ ls {}; }` and `${DATA:-{}}` have no such value, and so still take the path.
_IN_BRACES = re.compile(
    rf"""{_STRING.pattern}|'(?:[^'\\]|\\.)*'|[:,\[(]\s*(?P<empty>\{{\}})(?=\s*[,}}\])])|[{{}}]"""
)
_DECODER = json.JSONDecoder(strict=False, parse_int=str)
# `${NAME}` is a shell's variable.
_PLACEHOLDER = re.compile(rf"\{{\{{(?P<escaped>{NAME}|)\}}\}}|\{{\}}|(?<!\$)\{{(?P<name>{NAME})\}}")
_MARK = "\ud800"  # No argument can hold it, and JSON leaves it as it is.
_INNER_RUN = re.compile(r"\bstagecache['\"]?\s+run\s.*?\s--\s(.*)", re.DOTALL)


class CommandTemplate:
    """It refuses a command whose placeholders are unclear, before anything is staged."""

    def __init__(
        self, words: Sequence[str], inputs: Collection[str], outputs: Collection[str]
    ) -> None:
        self._words, names = words, [*inputs, *outputs]
        found = [match for word in words for match in _PLACEHOLDER.finditer(word)]
        unused = [name for name in names if name and name not in {m["name"] for m in found}]
        tops = {word.rpartition("=")[2].removeprefix("./").partition("/")[0] for word in words[1:]}
        self.outputs_without_braces = [name for name in unused if name in outputs and name in tops]
        self._escapable = {"", *names}
        for match in found:
            text = match["name"] or match["escaped"]
            if text and text not in names and (meant := _meant_by(match, text, unused)):
                if match["name"]:
                    kind = "input or output" if outputs else "input"
                    raise invalid(
                        f"The command has {{{text}}}, and there is no such {kind}.",
                        f"Did you mean {{{meant}}}? For the text itself, write {{{{{text}}}}}.",
                    )
                self._escapable.add(text)
        marked = " ".join(self.fill_in({name: name for name in names} | {"": _MARK}))
        if not inputs and _MARK in marked:
            hint = f"For an output, write {{{names[0]}}}. For a plain {{}}, write {{{{}}}}."
            raise invalid("The command has {}, and there is no source.", hint)
        if len(inputs) > 1 and _MARK in marked:
            choices = " or ".join(f"{{{name}}}" for name in inputs)
            raise invalid(
                "With several inputs, {} in the command could mean any of them.",
                f"Write {choices}, or {{{{}}}} for a plain {{}}.",
            )
        if (inner := _INNER_RUN.search(marked)) and _MARK in inner[1]:
            raise invalid(
                "The command is another `stagecache run`, so its {} could mean either source.",
                "Name both in one line: stagecache run a=SOURCE b=OTHER -- COMMAND {a} {b}",
            )

    def has_a_fixed_program(self) -> bool:
        return not _PLACEHOLDER.search(self._words[0])

    def fill_in(self, paths: Mapping[str, str]) -> list[str]:
        """`paths` has the path for `{}` under "". In JSON, only strings take a path."""
        escaped = {name: json.dumps(path, ensure_ascii=False)[1:-1] for name, path in paths.items()}
        return [self._fill_word(word, paths, escaped) for word in self._words]

    def _fill_word(self, word: str, paths: Mapping[str, str], escaped: Mapping[str, str]) -> str:
        word = _escape_empty_dicts(word)
        parts, done = [], 0
        for start, end in _json_spans(word):
            parts.append(self._replace(word[done:start], paths))
            for number, piece in enumerate(_STRING.split(word[start:end])):
                parts.append(self._replace(piece, escaped if number % 2 else {}))
            done = end
        return "".join([*parts, self._replace(word[done:], paths)])

    def _replace(self, text: str, paths: Mapping[str, str]) -> str:
        def value(match: re.Match[str]) -> str:
            if match["escaped"] is None:
                return paths.get(match["name"] or "", match[0])
            return match[0][1:-1] if match["escaped"] in self._escapable else match[0]

        return _PLACEHOLDER.sub(value, text)


def _meant_by(match: re.Match[str], text: str, unused: list[str]) -> str | None:
    """The input that it may be a slip for. Others, as in `{epoch}.pt`, are the program's own."""
    if not unused:
        return None
    import difflib

    before, after = match.string[: match.start()], match.string[match.end() :]
    stands_as_a_path = before[-1:] in ("", "=") and after[:1] in ("", "/")
    names = {name.lower(): name for name in unused}
    close = difflib.get_close_matches(text.lower(), names, 1, 0 if stands_as_a_path else 0.75)
    return names[close[0]] if close else None


def _escape_empty_dicts(word: str) -> str:
    """Write `{{}}` for each `{}` that is a whole, unquoted value inside other braces."""
    empty: list[int] = []
    pending: list[int] = []  # They count once the outer brace is closed.
    depth = position = 0
    while token := (_IN_BRACES if depth else _BRACE).search(word, position):
        position = token.end()
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if token.lastgroup:
            pending.append(token.start("empty"))
        if not depth:
            empty, pending = empty + pending, []
    for start in reversed(empty):
        word = word[:start] + "{{}}" + word[start + 2 :]
    return word


def _json_spans(word: str) -> list[tuple[int, int]]:
    text = word.replace("{{}}", "{  }")
    spans, position = [], 0
    while found := _JSON_START.search(text, position):
        start = found.start() if found["object"] else found.end()
        position = start + 1
        try:
            end = _DECODER.raw_decode(text, start)[1]
        except (ValueError, RecursionError):
            continue
        if found["object"] or not text[end:].strip():
            spans.append((start, position := end))
    return spans
