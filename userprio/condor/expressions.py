"""Parsing and evaluating untrusted ClassAd expressions with HTCondor's library, which is imported on first use.

HTCondor's evaluator cannot be interrupted, and an expression of forty short lines can run for years. Therefore only
constructs that are known to be cheap are allowed. Those that read the clock or a random number are rejected too,
because parsing a file must be deterministic.
"""

import functools
import math
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

lazy import classad2

from userprio.condor.formats.input_files import parse_classad_literal
from userprio.core.classad_values import CLASSAD_ERROR, CLASSAD_UNDEFINED, ClassAdValue, Expr

MAX_REFERENCED_ATTRIBUTES = 100
"""The maximum number of attributes that one value may reference, directly or indirectly."""

_MAX_UNTRUSTED_EXPRESSION_LENGTH = 2**14
_MAX_INPUT_CHARACTERS = 2**17
_MAX_EVALUATION_STEPS = 1e9

_LINEAR_TIME_FUNCTION_NAMES = (
    "ifthenelse isundefined iserror isstring isinteger isreal isboolean islist isclassad int real string bool floor "
    "ceiling round pow quantize min max sum avg size member identicalmember strcat substr strcmp stricmp toupper "
    "tolower split splitusername splitslotname versioncmp stringlistmember stringlistimember stringlistsize "
    "stringlistsum stringlistmin stringlistmax stringlistavg interval "
)
_LINEAR_TIME_FUNCTIONS = frozenset(_LINEAR_TIME_FUNCTION_NAMES.split())
_REGEX_FUNCTIONS = frozenset(("regexp", "regexps", "replace"))
_CLASSAD_KEYWORDS = frozenset(("true", "false", "undefined", "error", "is", "isnt"))

_STRING_LITERAL_PATTERN = re.compile(r'"(?:[^"]|(?<=\\)")*+"|"[^"]*\\"$')
_FUNCTION_CALL_PATTERN = re.compile(r"(\w+)\s*\(")
_IDENTIFIER_PATTERN = re.compile(r"(?<![\w.])[a-z_]\w*|(?<=\.)[a-z_]\w*")
_NESTED_AD_PATTERN = re.compile(r"\[\s*\w+\s*=(?![=?!])")
_NON_REFERENCE_PATTERN = re.compile(r"\w+\s*=(?![=?!])|(?<=\])\s*\.\s*\w+|\w+\s*\(")
_EVAL_ATTRIBUTE_PATTERN = re.compile(r'\beval\s*\(\s*"(\w+)"\s*\)')
_REGEX_ARGUMENT_PATTERN = re.compile(rf'\b(?:{"|".join(_REGEX_FUNCTIONS)})\s*\(\s*"((?:[^"]|(?<=\\)")*+)"\s*,')
_EXPONENTIAL_REGEX_PATTERN = re.compile(r"\)[*+{]|\(\?(?![:i])|\\[1-9gk]")
"""Matches a repeated group, recursion or a backreference, any of which can take exponential time."""


INERT_CONFIG_PATH = os.path.join(os.path.dirname(__file__), "inert.conf")

_MAX_EXPRESSION_LENGTH = 2**16
_MAX_OPERATOR_COUNT = 5000  # The library has no recursion limit, and 30,000 operators crash the process.
_MAX_REFERENCE_DEPTH = 12
_EVALUATION_LOCK = threading.Lock()
_OPERATOR_PATTERN = re.compile(r"[-+*/%<>&|^?.(\[{]|[=!]=|(?i:\bis)")
# htcondor2 registers most ClassAd functions, and classad2 imports it implicitly to return a nested ad.
_NEEDS_HTCONDOR_PATTERN = re.compile(
    r"(?i)\[|\b(?!(?:ifthenelse|isundefined|strcat|regexp|min|max|int|real)\b)\w+\s*\("
)

type AttributeLookup = Callable[[str], ClassAdValue | None]
"""Returns an ad's unevaluated attribute for a lowercase name, or None if the ad lacks it."""


class EvaluationCost(NamedTuple):
    """An estimate of an expression's evaluation steps: `factor` * (input characters) ** `degree`."""

    expression_length: int
    reference_counts: Mapping[str, int]
    """The number of occurrences of each lowercase identifier in the expression."""
    degree: int = 1
    factor: float = 1.0

    def is_within_limits(self, attribute_names: Sequence[str], values: Sequence[ClassAdValue]) -> bool:
        """Return whether evaluation is allowed when the referenced `attribute_names` have these `values`."""
        character_count = self.expression_length
        for name, value in zip(attribute_names, values, strict=True):
            if isinstance(value, Expr):
                value = value.text
            if isinstance(value, str):
                character_count += self.reference_counts.get(name, 0) * len(value)
        if character_count > _MAX_INPUT_CHARACTERS:
            return False
        return math.log(self.factor) + self.degree * math.log(character_count + 1) <= math.log(_MAX_EVALUATION_STEPS)


ZERO_EVALUATION_COST = EvaluationCost(0, frozendict())


@functools.lru_cache(maxsize=4096)
def estimate_evaluation_cost(text: str) -> EvaluationCost | None:
    """Return the cost of the expression `text`, or None if it must not be evaluated with any input."""
    if len(text) > _MAX_UNTRUSTED_EXPRESSION_LENGTH:
        return None
    lowercase_text = _EVAL_ATTRIBUTE_PATTERN.sub(r"\1", text.lower())
    unquoted_text = _STRING_LITERAL_PATTERN.sub("0", lowercase_text)
    call_counts = Counter(_FUNCTION_CALL_PATTERN.findall(unquoted_text))
    identifier_counts = Counter(_IDENTIFIER_PATTERN.findall(unquoted_text))
    disallowed_functions = call_counts.keys() - _LINEAR_TIME_FUNCTIONS - _REGEX_FUNCTIONS - _CLASSAD_KEYWORDS
    if disallowed_functions or "currenttime" in identifier_counts:
        return None
    if re.search(r"""['"]|//|/\*""", unquoted_text) or _has_nested_ad_with_references(unquoted_text):
        return None
    cost = EvaluationCost(len(text), identifier_counts)
    regex_call_count = sum(call_counts[function_name] for function_name in _REGEX_FUNCTIONS)
    if not regex_call_count:
        return cost
    patterns = _REGEX_ARGUMENT_PATTERN.findall(lowercase_text)
    substitution_count = regex_call_count - call_counts["regexp"]
    has_computed_pattern = len(patterns) != regex_call_count
    if has_computed_pattern or substitution_count > 1 or any(map(_EXPONENTIAL_REGEX_PATTERN.search, patterns)):
        return None
    return _add_regex_cost(cost, patterns, has_chained_search=substitution_count > 0 and regex_call_count > 1)


def _has_nested_ad_with_references(unquoted_text: str) -> bool:
    """Return whether `unquoted_text` has both a nested ad and an attribute reference.

    Inside a nested ad, the library evaluates a reference at every use, so each assignment can double the cost.
    """
    if not _NESTED_AD_PATTERN.search(unquoted_text):
        return False
    identifiers = _IDENTIFIER_PATTERN.findall(_NON_REFERENCE_PATTERN.sub("", unquoted_text))
    return not _CLASSAD_KEYWORDS.issuperset(identifiers)


def _add_regex_cost(cost: EvaluationCost, patterns: list[str], has_chained_search: bool) -> EvaluationCost:
    """Return `cost` with the backtracking of `patterns`: a quantifier adds a degree, and an alternative doubles it."""
    quantifier_count = max(len(re.findall(r"[*+{]", pattern)) for pattern in patterns)
    alternative_count = max(len(re.findall(r"[?|]", pattern)) for pattern in patterns)
    degree = quantifier_count + 1
    if has_chained_search:
        degree += 1
    return cost._replace(degree=degree, factor=len(patterns) * 2.0 ** min(alternative_count, 64))


class _ParsedExpression(NamedTuple):
    """An expression tree, and the attributes of its own ad that it references."""

    tree: Any
    context_ad: Any
    """The ClassAd in which `tree` is evaluated. It is reused, because the library never frees one."""
    references: tuple[str, ...]
    lowercase_references: tuple[str, ...]


def is_valid_expression(text: str) -> bool:
    """Return whether `text` is a ClassAd expression within the size limits."""
    return _parse_expression(text) is not None


def find_attribute_references(text: str) -> tuple[str, ...]:
    """Return the attributes that the expression `text` reads from its own ad. An invalid expression has none."""
    parsed_expression = _parse_expression(text)
    return () if parsed_expression is None else parsed_expression.references


def normalize_expression(text: str) -> str:
    """Return the expression `text` as HTCondor prints it, or unchanged if it is invalid."""
    parsed_expression = _parse_expression(text)
    return text if parsed_expression is None else _format_expression_tree(parsed_expression.tree)


def evaluate_expression(text: str, attributes: Mapping[str, ClassAdValue]) -> ClassAdValue:
    """Return the value of the expression `text` in an ad with `attributes`, or `error` if `text` is invalid."""
    return resolve_value(Expr(text), {name.lower(): value for name, value in attributes.items()}.get)


def resolve_value(value: ClassAdValue | None, lookup: AttributeLookup, limit_complexity: bool = False) -> ClassAdValue:
    """Return `value`, evaluated with `lookup` if it is an expression. None gives `undefined`.

    With `limit_complexity`, an expression that is too expensive or is not deterministic gives `error`.
    """
    if value is None:
        return CLASSAD_UNDEFINED
    if type(value) is not Expr:
        return value
    return _resolve_expression(value, lookup, limit_complexity, {}, 0)


@functools.lru_cache(maxsize=4096)
def _parse_expression(text: str) -> _ParsedExpression | None:
    """Parse `text`. Return None if it is invalid or exceeds a size limit."""
    if len(text) > _MAX_EXPRESSION_LENGTH or "\0" in text or len(_OPERATOR_PATTERN.findall(text)) > _MAX_OPERATOR_COUNT:
        return None
    if "htcondor2" not in sys.modules and _NEEDS_HTCONDOR_PATTERN.search(text):
        _import_htcondor()
    # Files and HTCondor's command lines use the old syntax, where a backslash is literal except before a quote. The
    # library's parser for that syntax ignores trailing text, so convert to the new syntax, and add brackets to make
    # the parser consume all of it.
    escaped_text = re.sub(r'\\(?!"(?!\s*$))', r"\\\\", text)
    try:
        if len(classad2.ClassAd(f"[_ = ({escaped_text})]")) != 1:
            return None
        tree = classad2.ExprTree(escaped_text)
        context_ad = classad2.ClassAd()
        attribute_names = [reference.partition(".")[0] for reference in context_ad.externalRefs(tree)]
    except classad2.ClassAdException, ValueError:
        return None
    if re.search(r"(?i)\beval\s*\(", text):  # eval() reads the attributes that its string argument references.
        for string_literal in re.findall(r'"([^"]*)"', text):
            attribute_names += find_attribute_references(string_literal)
    references = tuple(
        name for name in dict.fromkeys(attribute_names) if name.lower() not in ("", "target", "currenttime")
    )
    return _ParsedExpression(tree, context_ad, references, tuple(map(str.lower, references)))


def _import_htcondor() -> None:
    """Import htcondor2 without the local HTCondor configuration, in which a syntax error would end the process."""
    saved_variables = {name: os.environ.pop(name) for name in list(os.environ) if re.match("(?i)_?CONDOR_", name)}
    os.environ["CONDOR_CONFIG"] = INERT_CONFIG_PATH
    try:
        import htcondor2  # noqa: F401
    finally:
        del os.environ["CONDOR_CONFIG"]
        os.environ.update(saved_variables)


def _format_expression_tree(tree: Any) -> str:
    return str(classad2.ClassAd({"_": tree}).printOld()).partition("= ")[2].strip()


def _resolve_expression(
    expression: Expr,
    lookup: AttributeLookup,
    limit_complexity: bool,
    value_cache: dict[str, ClassAdValue],
    depth: int,
) -> ClassAdValue:
    """Evaluate `expression`. Each attribute that it references is evaluated once, and stored in `value_cache`."""
    if expression in (CLASSAD_UNDEFINED, CLASSAD_ERROR):
        return expression
    cost = estimate_evaluation_cost(expression.text) if limit_complexity else ZERO_EVALUATION_COST
    if cost is None or depth > _MAX_REFERENCE_DEPTH:
        return CLASSAD_ERROR
    parsed_expression = _parse_expression(expression.text)
    if parsed_expression is None:
        return CLASSAD_ERROR
    references = parsed_expression.lowercase_references
    for name in references:
        if name in value_cache:
            continue
        if limit_complexity and len(value_cache) >= MAX_REFERENCED_ATTRIBUTES:
            return CLASSAD_ERROR
        value_cache[name] = CLASSAD_UNDEFINED  # The value of a circular reference.
        value = lookup(name)
        if type(value) is Expr:
            value = _resolve_expression(value, lookup, limit_complexity, value_cache, depth + 1)
        if value is not None:
            value_cache[name] = value
    arguments = [value_cache[name] for name in references]
    if not cost.is_within_limits(references, arguments):
        return CLASSAD_ERROR
    return _evaluate_with_arguments(expression.text, *arguments)


@functools.lru_cache(maxsize=16384, typed=True)
def _evaluate_with_arguments(text: str, *arguments: ClassAdValue) -> ClassAdValue:
    """Return the value of the valid expression `text`, with `arguments` as the values of its references."""
    parsed_expression = _parse_expression(text)
    assert parsed_expression is not None
    tree, context_ad = parsed_expression.tree, parsed_expression.context_ad
    try:
        with _EVALUATION_LOCK:
            for name, argument in zip(parsed_expression.references, arguments, strict=True):
                if isinstance(argument, Expr):
                    parsed_argument = _parse_expression(argument.text)
                    context_ad[name] = parsed_argument.tree if parsed_argument else classad2.Value.Error
                else:
                    context_ad[name] = argument
            result = tree.eval(context_ad)
            if not isinstance(result, str | int | float):
                return parse_classad_literal(_format_expression_tree(tree.simplify(context_ad)))
    except classad2.ClassAdException, ValueError, OverflowError:
        return CLASSAD_ERROR
    # Value.Undefined and Value.Error are the truthy integers 2 and 1, so they must not be returned as numbers.
    if isinstance(result, classad2.Value):
        return CLASSAD_UNDEFINED if result is classad2.Value.Undefined else CLASSAD_ERROR
    if isinstance(result, str) and len(result) > _MAX_EXPRESSION_LENGTH:
        return CLASSAD_ERROR
    return result
