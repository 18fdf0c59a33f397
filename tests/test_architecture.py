"""The rules of the design that the import contract cannot state."""

import ast

import scanshard
from scanshard.sources import KINDS
from tests.support import ROOT

PACKAGE = ROOT / "src/scanshard"
MODULES = [
    *PACKAGE.rglob("*.py"),
    *(path for name in ("beam_jobs", "components", "pipelines") for path in (ROOT / name).glob("*.py")),
]


def test_only_sources_and_competitions_branch_on_a_kinds_name():
    found = []
    for path in (path for path in MODULES if not {"sources", "competitions"} & set(path.relative_to(ROOT).parts)):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare | ast.MatchValue):
                # "text" is also the type of an input field.
                names = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)} & KINDS.keys()
                if names - {"text"} or (names and "kind" in ast.unparse(node)):
                    found.append(f"{path}:{node.lineno}")
    assert len(MODULES) > 200
    assert not found


def test_components_use_only_public_names():
    nodes = [node for path in (ROOT / "components").glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    assert imported == {"json", "logging", "kfp.dsl", "scanshard"}
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "scanshard"}
    assert {"convert", "train", "predict"} <= used <= set(scanshard.__all__)
