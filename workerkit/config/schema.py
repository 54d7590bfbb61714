"""The JSON Schema of the settings file, for editors."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from workerkit.config import models


def json_schema() -> dict[str, Any]:
    schema = models.Settings.model_json_schema()
    tables = {"Settings": schema, **schema["$defs"]}
    for (table, key), meaning in meanings().items():
        field = tables[table]["properties"][key]
        field["description"] = meaning
        if field.get("default") is None:
            field.pop("default", None)
        # TOML has no null. A table that can be off is switched by a boolean.
        forms = field.get("anyOf", [])
        if {"type": "null"} in forms:
            forms.remove({"type": "null"})
            if "$ref" in forms[0] and key != "backoff":
                forms.append({"type": "boolean"})
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "workerkit",
    }


def meanings() -> dict[tuple[str, str], str]:
    """The docstring under each field of the models, by class and field name."""
    found = {}
    for table in ast.parse(inspect.getsource(models)).body:
        if isinstance(table, ast.ClassDef):
            for pair in pairwise(table.body):
                match pair:
                    case ast.AnnAssign(ast.Name(key)), ast.Expr(ast.Constant(str(meaning))):
                        found[table.name, key] = meaning
    return found
