"""Arithmetic that is written once, as assignments in Python, and given in each language."""

from __future__ import annotations

import ast
import re

_WORDS = {
    "cpp": {
        "int": "std::trunc",
        "round": "std::nearbyint",
        "math.ceil": "std::ceil",
        "math.floor": "std::floor",
        "min": "std::fmin",
        "max": "std::fmax",
        "abs": "std::abs",
        "math.sin": "std::sin",
        "math.pi": "CV_PI",
        "and": "&&",
    },
    "javascript": {
        "int": "Math.trunc",
        "round": "roundToEven",
        "math.ceil": "Math.ceil",
        "math.floor": "Math.floor",
        "min": "Math.min",
        "max": "Math.max",
        "abs": "Math.abs",
        "math.sin": "Math.sin",
        "math.pi": "Math.PI",
        "and": "&&",
        "==": "===",
        "!=": "!==",
    },
}
_WORD = re.compile(r"[a-z][\w.]*|[=!]=")


def translate(code: str, language: str, *parameters: str) -> str:
    """``code`` has comments and assignments of numbers, with "if" only as a whole value."""
    if language == "python":
        return code
    lines, declared = [], set(parameters)
    for line in code.splitlines():
        if not line or line.startswith("#"):
            lines.append(line.replace("#", "//", 1))
            continue
        (statement,) = ast.parse(line).body
        assert isinstance(statement, ast.Assign)
        sides = (getattr(side, "elts", [side]) for side in (*statement.targets, statement.value))
        for target, value in zip(*sides, strict=True):
            name, is_truth = _expression(target, language), isinstance(value, ast.BoolOp)
            kind = "let " if language == "javascript" else "bool " if is_truth else "double "
            lines.append(f"{kind * (name not in declared)}{name} = {_expression(value, language)};")
            declared.add(name)
    return "\n".join(lines)


def _expression(node: ast.expr, language: str) -> str:
    if isinstance(node, ast.IfExp):
        test, first, second = (
            _expression(n, language) for n in (node.test, node.body, node.orelse)
        )
        return f"{test} ? {first} : {second}"

    def word(found: re.Match[str]) -> str:
        name = _WORDS[language].get(found[0], found[0])
        return camel_case(name) if language == "javascript" else name

    return _WORD.sub(word, ast.unparse(node))


def camel_case(name: str) -> str:
    return re.sub(r"_([a-z])", lambda found: found[1].upper(), name)
