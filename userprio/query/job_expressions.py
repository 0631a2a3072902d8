"""Validation and evaluation of the ClassAd expressions of `--where`, `--by` and `--scale` on kept job attributes."""

import functools
import re
from collections.abc import Mapping, Sequence

from userprio.condor.expressions import find_attribute_references, is_valid_expression, resolve_value
from userprio.condor.formats.input_files import parse_classad_literal
from userprio.core.classad_values import CLASSAD_UNDEFINED, ClassAdValue, Expr
from userprio.core.errors import CallError, format_suggestion
from userprio.core.groups import strip_domain
from userprio.core.jobs.accounts import Account, KeptAttributes

_RESULT_CACHE_SIZE = 2**16
_ACCOUNT_ATTRIBUTES = frozenset({"owner", "accountinggroup"})
_REMEDY_BY_DIMENSION = frozendict(
    group="choose an accounting group with --group, or write Group for the attribute of that name",
    user="choose one with --user",
    submitter="choose one with --group and --user, or read AccountingGroup",
    schedd="tell schedds apart with --by schedd",
)
"""The dimensions that are not job attributes, each with the alternative to referencing it in an expression."""
_SINGLE_EQUALS_PATTERN = r"(?<![=!<>?])=(?![=?]|!=)"

type ExpressionValues = dict[str, ClassAdValue | None]
"""Values by expression text. None means that the expression references an attribute that was not kept."""


class JobExpressionEvaluator:
    """Evaluates a fixed set of expressions, and caches the results. The constructor validates the expressions."""

    def __init__(
        self, option_by_expression: Mapping[str, str], kept_names: Sequence[str], builtin_dimensions: Sequence[str]
    ) -> None:
        self._references_by_expression = {
            expression: _resolve_references(option_name, expression, kept_names, builtin_dimensions)
            for expression, option_name in option_by_expression.items()
        }
        referenced_names = {name for references in self._references_by_expression.values() for name in references}
        self.has_account_reference = bool(referenced_names & _ACCOUNT_ATTRIBUTES)
        self.required_attributes = referenced_names - _ACCOUNT_ATTRIBUTES
        """The lowercase names of the kept attributes that the expressions reference."""
        self._canonical_names = {name.lower(): name for name in ("Owner", "AccountingGroup", *kept_names)}
        self._missing_attributes: set[str] = set()
        self._evaluate_cached = functools.lru_cache(_RESULT_CACHE_SIZE)(self._evaluate_uncached)

    def evaluate(self, account: Account | None, kept_attributes: KeptAttributes) -> ExpressionValues:
        """Return the value of each expression for the jobs of `account` that have `kept_attributes`."""
        if not self._references_by_expression:
            return {}
        if self.has_account_reference:
            return self._evaluate_cached(kept_attributes, account)
        return self._evaluate_cached(kept_attributes, None)  # All accounts share one cache entry.

    def build_warnings(self) -> list[str]:
        """Return a warning if any evaluated job was stored without a referenced attribute."""
        if not self._missing_attributes:
            return []
        names_text = ", ".join(self._canonical_names[name] for name in sorted(self._missing_attributes))
        return [
            f"jobs stored before {names_text} was kept show as (not kept); `userprio ingest --rescan` fills them in"
        ]

    def _evaluate_uncached(self, kept_attributes: KeptAttributes, account: Account | None) -> ExpressionValues:
        attributes = {
            name: parse_classad_literal(text) for name, text in kept_attributes if name in self.required_attributes
        }
        if account:
            accounting_group = strip_domain(account.submitter) if account.has_accounting_group else CLASSAD_UNDEFINED
            attributes |= {"owner": account.owner, "accountinggroup": accounting_group}
        values: ExpressionValues = {}
        for expression, references in self._references_by_expression.items():
            is_attribute_name = (expression.lower(),) == references
            if missing_names := set(references) - attributes.keys():
                self._missing_attributes |= missing_names
                values[expression] = None
            elif is_attribute_name:
                values[expression] = attributes[references[0]]
            else:
                values[expression] = resolve_value(Expr(expression), attributes.get)
        return values


def _resolve_references(
    option_name: str, expression: str, kept_names: Sequence[str], builtin_dimensions: Sequence[str]
) -> tuple[str, ...]:
    """Return the lowercase attribute names in `expression`. Raise `CallError` if it is invalid or one is not kept."""
    available_names = {name.lower() for name in (*kept_names, *_ACCOUNT_ATTRIBUTES)}
    if expression.lower() in available_names and expression != "group":
        return (expression.lower(),)
    if re.fullmatch(r"\d+(\.\d+)?", expression):
        return ()
    if not is_valid_expression(expression):
        raise CallError(f"{option_name}: invalid ClassAd expression {expression!r}; {_suggest_syntax(expression)}")
    references = find_attribute_references(expression)
    for name in references:
        if name == "group" or (name in _REMEDY_BY_DIMENSION and name not in available_names):
            raise CallError(f"{option_name}: {name!r} is not a job attribute; {_REMEDY_BY_DIMENSION[name]}")
        if name.lower() not in available_names:
            hint = (
                format_suggestion(name, [*builtin_dimensions, *kept_names]) or f" (kept now: {', '.join(kept_names)})"
            )
            remedy = f"store it with `userprio ingest --keep {name} --rescan`"
            if len(references) > 1:  # `name` may be an unquoted string that is compared with another attribute.
                remedy = f'text needs double quotes, as in "{name}"; if it is an attribute, {remedy}'
            raise CallError(f"{option_name}: the attribute {name} was not kept; {remedy}{hint}")
    return tuple(name.lower() for name in references)


def _suggest_syntax(invalid_expression: str) -> str:
    example = "'ProjectName == \"x\"'"
    if is_valid_expression(re.sub(_SINGLE_EQUALS_PATTERN, "==", invalid_expression)):
        return f"to compare, write == in place of =, as in {example}"
    return f"write one such as {example}"
