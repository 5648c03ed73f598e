"""Escapes text, so that a spreadsheet, Markdown or LaTeX displays it and does not interpret it."""

import re

# Existing leading apostrophes also match, so that removing one always recovers the text.
_FORMULA = re.compile(r"(?!-\d+\Z)'*(?:\s*[-=+@]|[\t\r])")
_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's \\, a bracket or an asterisk would be read as its argument
    "*": "{*}",
    "±": r"$\pm$",
}


def escape_formula(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]>|&~$]|<(?!\d)|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _replace_control_characters(text))


def escape_latex(text: str) -> str:
    return _replace_control_characters(text).translate(str.maketrans(_LATEX_ESCAPES))


def _replace_control_characters(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
