"""Everything that a user's program may name, a line each."""

import inspect
import re

import click

import offmap
import offmap_models
from offmap.cli import offmap as command
from offmap.sb3 import VecMonitored
from offmap.spaces import Actions, Key, Spaces

_MADE_BY_OFFMAP = (offmap.Monitor, offmap.AsyncMonitor, offmap_models.NonConformant)


def surface(service):
    lines = [*_python(), *_commands(command, "offmap"), *_routes(service.get("/openapi.json"))]
    return {*lines, *re.findall(r"# TYPE (offmap_\w+ \w+)", service.http.get("/metrics").text)}


def missing(released, current):
    """The manual shows the fields of JSON objects but not their classes' names, so a class may be renamed."""
    objects = _json_objects(current).values()
    lost = {name for name, fields in _json_objects(released).items() if not any(fields <= each for each in objects)}
    return lost | {line for line in released if not line.startswith("JSON ") and line not in current}


def _json_objects(lines):
    objects = {}
    for name, _, field in (line.partition(".") for line in lines if line.startswith("JSON ")):
        objects.setdefault(name, set()).add(field)
    return objects


def _python():
    exported = [getattr(package, name) for package in (offmap, offmap_models) for name in package.__all__]
    for thing in [*exported, VecMonitored]:
        yield from [thing.__name__] if thing in _MADE_BY_OFFMAP else _call(thing.__name__, thing)
        for name, member in inspect.getmembers(thing) if inspect.isclass(thing) else ():
            module = getattr(getattr(member, "fget", member), "__module__", None) or ""
            if module.startswith("offmap") and not name.startswith("_"):
                yield from _call(f"{thing.__name__}.{name}", member)
    for thing in (Spaces, Key, Actions, Actions.declared_by):
        yield from _call(thing.__qualname__, thing)


def _call(name, thing):
    yield name
    function = thing.__init__ if inspect.isclass(thing) else thing
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        yield f"{name}({each.name}{f' in place {place}' if each.kind == each.POSITIONAL_OR_KEYWORD else ''})"
    needed = [each.name for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD]
    yield f"{name} needs only ({', '.join(needed)})"


def _commands(group, path):
    context = click.Context(group)
    for name in group.list_commands(context):
        each, called = group.get_command(context, name), f"{path} {name}"
        needed = [
            part.opts[0] if isinstance(part, click.Option) else "ARGUMENT" for part in each.params if part.required
        ]
        yield f"{called} needs only ({', '.join(sorted(needed))})"
        for option in (part for part in each.params if isinstance(part, click.Option)):
            yield from (f"{called} {flag}" for flag in option.opts + option.secondary_opts)
            yield from (f"{called} {option.opts[0]} {choice}" for choice in getattr(option.type, "choices", ()))
        if isinstance(each, click.Group):
            yield from _commands(each, called)


def _routes(described):
    for path, methods in described["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield route
            yield from (f"{route}?{each['name']}" for each in operation.get("parameters", ()) if each["in"] == "query")
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            yield from (f"{route} {{{field}}}" for field in body.get("properties", ()))
    for name, schema in described["components"]["schemas"].items():
        yield from (f"JSON {name}.{field}" for field in schema.get("properties", ()))
