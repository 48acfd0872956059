"""Writes reference.md from the public names' signatures and docstrings: `make docs`."""

import ast
import inspect
import itertools
import re
import runpy
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lora_kit.commands import Settings
from lora_kit.plugin import hookspecs

PAGE = Path(__file__).with_name("reference.md")
SURFACE = runpy.run_path(str(PAGE.parents[1] / "tests/released/surface.py"))
OPENING = """# Python reference

`make docs` writes this page from the code. It has every public name, and [Python](python.md) shows them in use. Keyword
`options` are [those of the command](commands.md), and `help()` or an editor lists each function's."""


def prose(text: str | None) -> str:
    return inspect.cleandoc(text or "")


def signature(node: ast.FunctionDef, name: str = "") -> str:
    """As the source spells it, so that it is the same under every version of the libraries."""
    if node.args.args and node.args.args[0].arg in ("self", "cls"):
        node.args.args.pop(0)
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and not name else ""
    if any("property" in ast.unparse(each) for each in node.decorator_list):
        return f"{node.name}{returns.replace(' ->', ':')}"
    return f"{name or node.name}({ast.unparse(node.args)}){returns}".replace("os.PathLike[str]", "Path")


def members(node: ast.ClassDef) -> Iterator[tuple[str, str]]:
    """Each public attribute's or method's code, and its docstring."""
    is_init = [each for each in node.body if getattr(each, "name", "") == "__init__"]
    for body in (node.body, *(each.body for each in is_init)):
        for each, after in itertools.pairwise([*body, None]):
            said = after.value.value if isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant) else None
            if isinstance(each, ast.FunctionDef) and (not each.name.startswith("_") or each.name == "__call__"):
                yield signature(each), prose(ast.get_docstring(each))
            elif isinstance(each, ast.AnnAssign | ast.Assign) and (body is node.body or said):
                code = ast.unparse(each).removeprefix("self.")
                code = re.sub(r" = _Kept\[(.*)\]\(.*", r": \1", code)
                if not code.startswith("_"):
                    yield code.partition(" = field(")[0] if body is node.body else code.partition(" = ")[0], prose(said)


def entry(name: str, value: Any) -> str:
    node = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    if isinstance(node, ast.FunctionDef):
        return f"### {name}\n\n`{signature(node)}`\n\n{prose(ast.get_docstring(node))}"
    bases = [ast.unparse(each) for each in node.bases if ast.unparse(each) not in ("ABC", "NamedTuple")]
    made = [each for each in node.body if getattr(each, "name", "") == "__init__" and name != "Model"]
    parts = [f"### {name}", *(f"`{signature(each, name)}`" for each in made), prose(ast.get_docstring(node))]
    parts += [f"Extends {', '.join(f'`{each}`' for each in bases)}."] * bool(bases)
    if issubclass(value, Settings) and value is not Settings:
        return "\n\n".join([*parts, ", ".join(f"`{option}`" for option in value.options())])
    listed = (f"- `{code}`" + f": {' '.join(said.split())}" * bool(said) for code, said in members(node))
    return "\n\n".join(filter(None, [*parts, "\n".join(listed)]))


def section(title: str, opening: str | None, values: dict[str, Any]) -> str:
    is_code = {name: value for name, value in values.items() if inspect.isclass(value) or inspect.isroutine(value)}
    ours = {name: value for name, value in is_code.items() if SURFACE["is_ours"](value) and "keywords" not in title}
    others = ", ".join(f"`{name}`" for name in values if name not in ours)
    entries = (entry(name, value) for name, value in ours.items())
    return "\n\n".join(
        filter(None, [f"## {title}", prose(opening), others and f"Types and constants: {others}.", *entries])
    )


def page() -> str:
    modules = SURFACE["public_modules"]()
    hooks = {name: value for name, value in vars(hookspecs).items() if hasattr(value, "lora_kit_spec")}
    sections = [section(m.__name__, m.__doc__, {name: getattr(m, name) for name in m.__all__}) for m in modules]
    contents = ", ".join(f"[`{m.__name__}`](#{m.__name__.replace('.', '')})" for m in modules) + ", [the hooks](#hooks)"
    return "\n\n".join([OPENING, contents, *sections, section("Hooks", hookspecs.__doc__, hooks)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
