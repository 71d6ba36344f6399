"""Each remedy in the compiler's source has a test in this folder that follows it."""

import ast
import importlib
from pathlib import Path

import hopline.compiler

REFUSALS = {"Refusal", "FixedPlace", "Blocker", "LoopRefused", "Unlike", "Check"}


def remedies_in(path):
    """The last argument of each refusal, and each local variable that is called `remedy`."""
    relative = path.relative_to(Path(hopline.compiler.__file__).parent).with_suffix("")
    module = importlib.import_module(".".join(("hopline.compiler", *relative.parts)))
    tree = ast.parse(path.read_text("utf-8"))
    for node in ast.walk(tree):
        given = None
        if isinstance(node, ast.Call) and len(node.args) > 1:
            is_refusal = ast.unparse(node.func) in REFUSALS
            given = node.args[-1] if is_refusal else None
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "remedy":
            given = node.value
        if isinstance(given, ast.Constant):
            yield given.value
        elif isinstance(given, ast.JoinedStr):
            yield ast.unparse(given)
        elif isinstance(given, ast.Name) and given.id.isupper():
            yield getattr(module, given.id)


def followed_in(path):
    """The words of the remedies that a file of tests follows."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("Followed", "advises"):
            yield node.args[0].value


def test_every_remedy_is_followed_by_a_test():
    words = [each for path in Path(__file__).parent.glob("*.py") for each in followed_in(path)]
    paths = Path(hopline.compiler.__file__).parent.rglob("*.py")
    remedies = {remedy for path in paths for remedy in remedies_in(path)}
    assert len(remedies) > 40
    assert [remedy for remedy in remedies if not any(each in remedy for each in words)] == []
