"""Cases that are read once, and then kept in the cache."""

from typing import Any

from shapemc.cases.cache import ResultCache
from shapemc.cases.reader import Case, ReadSettings, with_scan
from shapemc.cases.sources import CaseSource
from shapemc.cases.validation import open_case
from shapemc.errors import InputError


def read_cached_case(source: CaseSource, settings: ReadSettings, cache: ResultCache, *, scan: Any = None) -> Case:
    """Return the surfaces of a case through the cache."""
    opened = open_case(settings, cache, source)
    if isinstance(opened, InputError):
        raise opened
    return with_scan(Case(surfaces=opened[0].outlines()), scan)
