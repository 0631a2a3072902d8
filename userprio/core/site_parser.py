"""Parsing and validation of the site file's TOML. Each error gives a line number and a remedy."""

import bisect
import contextlib
import itertools
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime

from userprio.core.errors import CallError, Error, format_suggestion
from userprio.core.groups import MAX_GROUP_DEPTH, ROOT_GROUP
from userprio.core.periods import DEFAULT_FISCAL_YEAR_START, FiscalYearStart, TimeZone
from userprio.core.site import AWARD_UNITS, METRIC_KEY_BY_PRICE_KEY, Award, DateRange, Move, Rate, ScheddLifetime, Site
from userprio.core.time_parsing import parse_time_zone

_ROOT_TABLE = ""
_VALID_KEYS_BY_TABLE: Mapping[str, tuple[str, ...]] = frozendict(
    {
        _ROOT_TABLE: ("name", "timezone", "year_starts", "currency", "rate", "award", "move", "schedd"),
        "rate": ("since", "until", *METRIC_KEY_BY_PRICE_KEY, "bill_waste"),
        "award": ("group", "since", "until", *AWARD_UNITS, "warn_at"),
        "move": ("from", "to", "user", "since", "until", "reason"),
        "schedd": ("name", "since", "until", "ignore"),
    }
)
_MAX_QUOTED_VALUE_LENGTH = 60
# The quantifiers are possessive, so that a long line takes linear time.
_KEY_LINE_PATTERN = re.compile(r"""\s*+(?P<brackets>\[*+)\s*+["']?(?P<key>[^\s"'=\].]++)["']?\s*+[=\].]""")


class _LineIndex:
    """The line numbers of the keys and table headers of a TOML text, which `tomllib` does not report."""

    def __init__(self, text: str) -> None:
        self._line_numbers_by_key: dict[str, list[int]] = {}
        self._header_line_numbers_by_table: dict[str, list[int]] = {}
        for line_number, line in enumerate(text.split("\n"), 1):
            if match := _KEY_LINE_PATTERN.match(line):
                self._line_numbers_by_key.setdefault(match["key"], []).append(line_number)
                if match["brackets"] == "[[":
                    self._header_line_numbers_by_table.setdefault(match["key"], []).append(line_number)

    def find_key(self, key: str, after_line_number: int) -> int | None:
        """Return the number of the first line after `after_line_number` that starts with `key`, if any."""
        line_numbers = self._line_numbers_by_key.get(key, [])
        index = bisect.bisect(line_numbers, after_line_number)
        return line_numbers[index] if index < len(line_numbers) else None

    def iter_headers(self, table_name: str) -> Iterator[int]:
        """Yield the line number of each `[[table_name]]`."""
        return iter(self._header_line_numbers_by_table.get(table_name, []))


class _TomlTable:
    """The root table of a site file or one entry of an array of tables, with typed getters that validate."""

    def __init__(
        self,
        values: Mapping[str, object],
        file_name: str,
        line_index: _LineIndex,
        table_name: str = _ROOT_TABLE,
        header_line_number: int = 0,
    ) -> None:
        """Raise `Error` if `values` has a key that is invalid in `table_name`."""
        self._values, self._file_name, self._line_index = values, file_name, line_index
        self._header_line_number = header_line_number
        for key in values:
            if key not in _VALID_KEYS_BY_TABLE[table_name]:
                raise self.build_error(key, _format_unknown_key_message(key, table_name))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def find_location(self, key: str = "") -> str:
        """Return `file:line` of `key`, or else of the table's header."""
        line_number = self._line_index.find_key(key, self._header_line_number) if key in self else None
        return f"{self._file_name}:{line_number or self._header_line_number or 1}"

    def build_error(self, key: str, message: str) -> Error:
        """Return an `Error` with `message` at the location of `key`."""
        return Error(message, self.find_location(key))

    def build_value_error(self, key: str, requirement: str, remedy: str) -> Error:
        """Return an `Error` that says that `key` must be `requirement`, with its actual value and `remedy`."""
        actual_value = f", got {_format_toml_value(self._values[key])}" if key in self else ""
        return self.build_error(key, f"{key} must be {requirement}{actual_value}; {remedy}")

    def iter_tables(self, table_name: str) -> Iterator[_TomlTable]:
        """Yield each `[[table_name]]` entry."""
        tables = self._values.get(table_name, [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise self.build_error(
                table_name,
                f"{table_name} must be an array of tables; "
                f"write each {table_name} under a line [[{table_name}]], with two brackets",
            )
        header_line_numbers = self._line_index.iter_headers(table_name)
        for table in tables:
            yield _TomlTable(table, self._file_name, self._line_index, table_name, next(header_line_numbers, 0))

    def get_string(self, key: str, example: str, is_required: bool = False) -> str:
        """Return the stripped string of `key`, or "" if it is absent. `example` is for the error message."""
        value = self._values.get(key, "")
        if not isinstance(value, str) or (is_required and not value.strip()):
            raise self.build_value_error(key, "given as text", f'write it as in {key} = "{example}"')
        return value.strip()

    def get_group_name(self, key: str) -> str:
        """Return the required group name of `key`."""
        name = self.get_string(key, "physics.cms", is_required=True)
        if re.search(r"[\s,@]|^\.|\.$|\.\.", name) or name.count(".") >= MAX_GROUP_DEPTH:
            raise self.build_value_error(key, "a group name", f'write one full name, as in {key} = "physics.cms"')
        if name.lower() == ROOT_GROUP:
            return ROOT_GROUP
        return name

    def get_number(self, key: str, example: float, default: float = 0.0, maximum: float = 1e15) -> float:
        """Return the number of `key`, from 0 to `maximum`, or `default` if it is absent."""
        value = self._values.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= maximum:
            raise self.build_value_error(
                key, f"a number from 0 to {maximum:g}", f"write it with no quotes, as in {key} = {example}"
            )
        return float(value)

    def get_boolean(self, key: str) -> bool:
        """Return the boolean of `key`, or True if it is absent."""
        value = self._values.get(key, True)
        if not isinstance(value, bool):
            raise self.build_value_error(key, "true or false", "write it with no quotes")
        return value

    def get_date(self, key: str) -> date | None:
        """Return the date of `key`, which may be quoted, or None if it is absent."""
        value = self._values.get(key)
        if value is None:
            return None
        remedy = f"write it as in {key} = 2026-07-01"
        if isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", value):
            try:
                value = date.fromisoformat(value)
            except ValueError:
                raise self.build_value_error(key, "a day that exists", remedy) from None
        if not isinstance(value, date) or isinstance(value, datetime):
            raise self.build_value_error(key, "a day", remedy)
        if not 1970 < value.year < 2200:
            raise self.build_value_error(key, "between 1971 and 2199", "omit it for an open-ended range")
        return value

    def get_date_range(self) -> DateRange:
        """Return the non-empty range of the keys `since` and `until`."""
        since, until = self.get_date("since"), self.get_date("until")
        if since and until and until <= since:
            raise self.build_value_error("until", f"later than since ({since})", "the range excludes its until day")
        return DateRange(since, until)


def parse_site_file(text: str, file_name: str) -> Site:
    """Return the site that the TOML `text` describes. Raise `Error` with `file_name` and a line if it is invalid."""
    root_table = _TomlTable(_parse_toml(text, file_name), file_name, _LineIndex(text))
    return Site(
        root_table.get_string("name", "Example Research Computing"),
        _parse_fiscal_year_start(root_table),
        root_table.get_string("currency", "EUR"),
        _parse_rates(root_table),
        [_parse_award(table) for table in root_table.iter_tables("award")],
        [_parse_move(table) for table in root_table.iter_tables("move")],
        _parse_schedd_lifetimes(root_table),
        _parse_zone(root_table),
    )


def _parse_toml(text: str, file_name: str) -> dict[str, object]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:  # Its message gives the line and the column.
        remedy = "text needs quotes, a number has a decimal point and no comma (0.02), and a day is written 2026-07-01"
        raise Error(f"invalid TOML: {error}; {remedy}", file_name) from None
    except ValueError, RecursionError:
        raise Error("a value is too long or too deeply nested to parse; shorten it", file_name) from None


def _parse_zone(root_table: _TomlTable) -> TimeZone:
    """Return the zone of the key `timezone`, or None if it is absent. A name for the reader's zone is invalid."""
    if "timezone" not in root_table:
        return None
    zone_name = root_table.get_string("timezone", "Europe/Berlin", is_required=True)
    if zone_name.lower() not in ("local", "localtime"):
        with contextlib.suppress(CallError):
            return parse_time_zone(zone_name)
    raise root_table.build_value_error(
        "timezone", "the IANA name of a time zone", 'write it as in timezone = "Europe/Berlin"'
    )


def _parse_fiscal_year_start(root_table: _TomlTable) -> FiscalYearStart:
    if "year_starts" not in root_table:
        return DEFAULT_FISCAL_YEAR_START
    month_and_day = root_table.get_string("year_starts", "07-01")
    try:
        start_date = datetime.strptime(f"2001-{month_and_day}", "%Y-%m-%d")  # Not a leap year, so 02-29 fails.
    except ValueError:
        raise root_table.build_value_error(
            "year_starts", "a month and a day that every year has", 'write it as in year_starts = "07-01"'
        ) from None
    return FiscalYearStart(start_date.month, start_date.day)


def _parse_rates(root_table: _TomlTable) -> list[Rate]:
    """Return the `[[rate]]` entries, whose date ranges must not overlap."""
    tables, rates = list(root_table.iter_tables("rate")), []
    for table in tables:
        prices = {key: table.get_number(key, 0.02) for key in METRIC_KEY_BY_PRICE_KEY}
        rates.append(Rate(table.get_date_range(), **prices, bill_waste=table.get_boolean("bill_waste")))
    if overlap := _find_overlap(enumerate(rate.date_range for rate in rates)):
        first_table, second_table = (tables[index] for index in overlap)
        remedy = "set the earlier rate's until, which may equal the later rate's since"
        raise second_table.build_error("since", f"this rate overlaps that of {first_table.find_location()}; {remedy}")
    return rates


def _find_overlap(indexed_ranges: Iterable[tuple[int, DateRange]]) -> list[int]:
    """Return the indexes of two overlapping `indexed_ranges` in ascending order, or an empty list."""
    sorted_ranges = sorted(indexed_ranges, key=lambda indexed_range: indexed_range[1].since or date.min)
    for (earlier_index, earlier_range), (later_index, later_range) in itertools.pairwise(sorted_ranges):
        if earlier_range.overlaps(later_range):
            return sorted((earlier_index, later_index))
    return []


def _parse_award(table: _TomlTable) -> Award:
    units = [unit for unit in AWARD_UNITS if unit in table]
    if len(units) != 1:
        message = f"an award needs exactly one of {', '.join(AWARD_UNITS)}, as in core_hours = 2_000_000"
        raise table.build_error(units[-1] if units else "", message)
    [unit] = units
    amount = table.get_number(unit, 2_000_000)
    warn_at = table.get_number("warn_at", 0.9, default=0.9, maximum=10)
    return Award(
        table.get_group_name("group"), table.get_date_range(), unit, amount, warn_at, table.find_location("group")
    )


def _parse_move(table: _TomlTable) -> Move:
    source_group, target_group = table.get_group_name("from"), table.get_group_name("to")
    if source_group.lower() == target_group.lower():
        raise table.build_error("to", f"this moves {source_group} to itself; set `to` to another group")
    user, reason = table.get_string("user", "ann"), table.get_string("reason", "submitted under the wrong group")
    return Move(source_group, target_group, user, table.get_date_range(), reason, table.find_location("from"))


def _parse_schedd_lifetimes(root_table: _TomlTable) -> list[ScheddLifetime]:
    """Return the `[[schedd]]` entries, whose names must be unique without regard to case."""
    lifetime_by_name: dict[str, ScheddLifetime] = {}
    for table in root_table.iter_tables("schedd"):
        name = table.get_string("name", "ap1.example.org", is_required=True)
        if name.lower() in lifetime_by_name:
            raise table.build_error("name", f"duplicate schedd {name}; give its since and its until in one entry")
        is_ignored = "ignore" in table and table.get_boolean("ignore")
        lifetime_by_name[name.lower()] = ScheddLifetime(
            name, table.get_date_range(), table.find_location("name"), is_ignored
        )
    return list(lifetime_by_name.values())


def _format_unknown_key_message(key: str, table_name: str) -> str:
    valid_keys = _VALID_KEYS_BY_TABLE[table_name]
    hint = format_suggestion(key, valid_keys) or f"; the keys are {', '.join(valid_keys)}"
    if table_name == _ROOT_TABLE:
        return f"a site file has no key {key}{hint}"
    if key in _VALID_KEYS_BY_TABLE[_ROOT_TABLE]:
        hint = "; put it above the first line in brackets"
    return f"[[{table_name}]] has no key {key}{hint}"


def _format_toml_value(value: object) -> str:
    """Return `value` for an error message: a scalar on one line and truncated, or else its type."""
    match value:
        case list():
            return "an array"
        case dict():
            return "a table"
        case bool():
            return str(value).lower()
        case int() if value.bit_length() > 64:  # `str` raises for the longest hexadecimal integers.
            return "an integer of more than 64 bits"
        case str() if len(value) > _MAX_QUOTED_VALUE_LENGTH:
            return repr(value[:_MAX_QUOTED_VALUE_LENGTH] + "...")
        case str():
            return repr(value)
    return str(value)


def diff_site_files(old_text: str, new_text: str) -> list[str]:
    """Return a line for each key or entry that is in only one of the valid site files `old_text` and `new_text`."""
    old_entries, new_entries = _format_entries(old_text), _format_entries(new_text)
    common_entries = set(old_entries) & set(new_entries)
    removals = [f"removed {entry}" for entry in old_entries if entry not in common_entries]
    additions = [f"added {entry}" for entry in new_entries if entry not in common_entries]
    return removals + additions


def _format_entries(text: str) -> list[str]:
    """Return each root key and each table of the site file `text` on one line."""
    entries = []
    for key, value in tomllib.loads(text).items():
        if isinstance(value, list):
            entries += [f"[[{key}]] {_format_inline_table(table)}" for table in value]
        else:
            entries.append(f"{key} = {value}")
    return entries


def _format_inline_table(table: Mapping[str, object]) -> str:
    return ", ".join(f"{key} = {value}" for key, value in sorted(table.items()))
