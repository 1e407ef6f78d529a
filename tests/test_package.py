import ast
import importlib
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
