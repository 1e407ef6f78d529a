import ast
import importlib
import inspect
from pathlib import Path

import streamkit_engine


def test_each_lazy_name_is_what_type_checkers_are_told():
    tree = ast.parse(Path(streamkit_engine.__file__).read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.level]
    declared = {
        alias.name: getattr(importlib.import_module(f"streamkit_engine.{node.module}"), alias.name)
        for node in imports
        for alias in node.names
        if alias.name != "lazy_names"
    }
    assert {name: getattr(streamkit_engine, name) for name in streamkit_engine.__all__} == declared


PUBLIC = [
    "",
    ".adapters",
    ".agents",
    ".batch",
    ".journal",
    ".relay",
    ".server",
    ".terminal",
    ".testing",
    ".workers",
]


def public_names():
    for package in PUBLIC:
        module = importlib.import_module(f"streamkit_engine{package}")
        yield from ((name, getattr(module, name)) for name in module.__all__)
    yield from vars(importlib.import_module("streamkit_engine.errors")).items()
    yield "RedisJournal", importlib.import_module("streamkit_engine.journal").RedisJournal
    for name in "RedisService", "Worker":
        yield name, getattr(importlib.import_module("streamkit_engine.workers"), name)


def test_every_public_class_function_and_method_has_a_docstring():
    def is_ours(value):
        code = value.fget if isinstance(value, property) else value
        return callable(code) and str(getattr(code, "__module__", "")).startswith("streamkit_engine")

    lacking = set()
    for name, value in filter(lambda pair: is_ours(pair[1]), public_names()):
        members = inspect.getmembers(value, is_ours) if inspect.isclass(value) else []
        lacking |= {f"{name}.{key}" for key, each in members if key[0] != "_" and not inspect.getdoc(each)}
        if not value.__doc__ or value.__doc__.startswith(f"{name}("):  # a dataclass makes up its own
            lacking.add(name)
    assert sorted(lacking) == []
