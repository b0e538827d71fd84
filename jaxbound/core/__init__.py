"""What every layer shares: input checks, statuses, result pytrees and optional imports."""

from jaxbound.core.checks import (
    FINITE,
    NON_NEGATIVE,
    OPEN_UNIT,
    POSITIVE,
    UNIT,
    Rule,
    as_floats,
    by_label,
    check_row_order,
    choose,
    column_names,
    is_concrete,
    need_key,
    optional_key,
    poison,
    whole_number,
    wraps_round,
)
from jaxbound.core.extras import import_extra
from jaxbound.core.results import Result, result, static, table
from jaxbound.core.status import Status, flag, merge

__all__ = [
    "FINITE",
    "NON_NEGATIVE",
    "OPEN_UNIT",
    "POSITIVE",
    "UNIT",
    "Result",
    "Rule",
    "Status",
    "as_floats",
    "by_label",
    "check_row_order",
    "choose",
    "column_names",
    "flag",
    "import_extra",
    "is_concrete",
    "merge",
    "need_key",
    "optional_key",
    "poison",
    "result",
    "static",
    "table",
    "whole_number",
    "wraps_round",
]
