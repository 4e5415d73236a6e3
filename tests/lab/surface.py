"""All that a user's program can rely on, one fact a line.

`python -m tests.lab.surface > tests/released/surface.txt` records an addition.
"""

import dataclasses
import inspect
import re
import tempfile
import typing
import urllib.request
from pathlib import Path

import click

import stagecache
from stagecache.cli import commands
from stagecache.errors import Code
from stagecache.remotes import Remote
from stagecache.setting_values import PARSERS
from tests.lab.node import Node


def facts(node):
    return sorted(
        {
            *python_names(stagecache),
            *flags(commands, "stagecache"),
            *(f"setting {name}" for name in PARSERS),
            *(f"setting remotes.NAME.{each.name}" for each in dataclasses.fields(Remote)),
            *(f"error {code}" for code in typing.get_args(Code)),
            *rest(node.rest("GET", "/openapi.json")[1]),
            *metrics(node),
        }
    )


def python_names(module):
    for name in module.__all__:
        thing, spelled = getattr(module, name), f"python {module.__name__}.{name}"
        if inspect.ismodule(thing):
            yield from python_names(thing)
        elif inspect.isclass(thing):
            yield from _members(thing, spelled)
        else:
            yield from _parameters(thing, spelled)


def _members(kind, spelled):
    yield spelled
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else []
    protocols = {"__enter__", "__fspath__", "__str__", "__truediv__"}
    inherited = [each for each in kind.__mro__ if each.__module__.startswith("stagecache")]
    own = [name for each in inherited for name in vars(each)]
    for name in {*own, *inspect.get_annotations(kind), *(each.name for each in fields)}:
        if name in protocols or not name.startswith("_"):
            yield f"{spelled}.{name}"
            if inspect.isfunction(member := vars(kind).get(name)) and name not in protocols:
                yield from _parameters(member, f"{spelled}.{name}")


def _parameters(function, spelled):
    yield spelled
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self" and each.kind is not each.VAR_KEYWORD:
            position = f" at {place}" * (each.kind is not each.KEYWORD_ONLY)
            default = f" = {each.default!r}" * (each.default is not each.empty)
            yield f"{spelled}({each.name}{position}{default})"


def flags(command, spelled):
    arguments = [each.name.upper() for each in command.params if isinstance(each, click.Argument)]
    yield f"command {' '.join([spelled, *arguments])}"
    for option in command.params:
        if isinstance(option, click.Option) and not option.hidden:
            value = "" if option.is_flag else " " + "|".join(getattr(option.type, "choices", "_"))
            yield from (f"command {spelled} {flag}{value}" for flag in option.opts)
    for name, each in getattr(command, "commands", {}).items():
        yield from flags(each, f"{spelled} {name}")


def rest(schema):
    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            spelled = f"route {method.upper()} {path}"
            for each in route.get("parameters", []):
                yield f"{spelled} {each['in']} {each['name']}: {_type(each['schema'])}"
            for body in route.get("requestBody", {}).get("content", {}).values():
                yield from _fields(body["schema"], f"{spelled} body ")
            for status, reply in route["responses"].items():
                for media, body in reply.get("content", {}).items():
                    yield f"{spelled} gives {status} {media}: {_type(body.get('schema', {}))}"
    for name, each in schema["components"]["schemas"].items():
        yield from _fields(each, f"json {name}.")


def _fields(schema, start):
    return (f"{start}{name}: {_type(each)}" for name, each in schema["properties"].items())


def _type(schema):
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if choices := schema.get("anyOf"):
        return "|".join(map(_type, choices))
    if choices := schema.get("enum"):
        return "|".join(f'"{each}"' if each else "null" for each in choices)
    kinds = schema.get("type", "any")
    named = schema.get("format") or "|".join([kinds] if isinstance(kinds, str) else kinds)
    return f"{named} of {_type(schema['items'])}" if "items" in schema else named


def metrics(node):
    token = Path(node.info()["token_file"]).read_text().strip()
    request = urllib.request.Request(
        f"{node.info()['url']}/metrics", headers={"Authorization": f"Bearer {token}"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        kinds = re.findall(r"^# TYPE (stagecache_\w+ \w+)", reply.read().decode(), re.MULTILINE)
    return (f"metric {each}" for each in kinds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        node = Node(folder)
        try:
            print(*facts(node), sep="\n")
        finally:
            node.close()
