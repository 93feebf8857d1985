"""Adds a fingerprint of each registered operator to the keys of torch.compile's disk caches.

torch's keys contain only an operator's name, but a compiled graph also depends on the schema and the output dtypes and
shapes. Every key covers all operators: torch computes the key before it knows which operators the backward pass uses.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kilnjit._api.program import Program
from kilnjit._build import make_recipe
from kilnjit._cpp import include_scan
from kilnjit._system import settings
from kilnjit._system.hashing import digest, digest_of
from kilnjit._system.paths import resolve
from kilnjit.torch._startup._kilnjit_import_hook import KilnjitFinder

_CODE_CACHE = "torch._inductor.codecache"

_fingerprints: dict[str, Callable[[], object]] = {}


def add(name: str, fingerprint: Callable[[], object]) -> None:
    """Register `fingerprint`. It must return the same JSON data in every process, until the operator changes."""
    if not _fingerprints:
        if _CODE_CACHE in sys.modules:
            _extend_keys(sys.modules[_CODE_CACHE])
        else:  # Importing Inductor takes seconds, so patch it only when the program imports it.
            sys.meta_path.insert(0, KilnjitFinder(_CODE_CACHE, _extend_keys))
    _fingerprints[name] = fingerprint


def source_digest(program: Program) -> str:
    """Return a digest of a program's options, its sources, and every user header that the sources could include."""
    environment = settings.read()
    options = program.options.under(environment)
    sources = program.sources
    recipe = make_recipe.from_sources("object", sources.origins, sources.peek(), options, environment, ())
    headers = include_scan.headers(recipe, environment)
    contents = sorted(digest(include_scan.content(resolve(path, recipe.links))) for path in headers)
    return digest_of([recipe.portable_facts(), contents, options.dtypes])


def _extend_keys(codecache: ModuleType) -> None:
    """Add the fingerprints to FxGraphHashDetails, whose attributes torch hashes. AOTAutograd's cache subclasses it."""
    details = codecache.FxGraphHashDetails
    initialise = details.__init__

    @functools.wraps(initialise)
    def with_operators(self: Any, *args: Any, **keywords: Any) -> None:
        self.kilnjit_operators = digest_of([(name, make()) for name, make in sorted(_fingerprints.items())])
        initialise(self, *args, **keywords)

    details.__init__ = with_operators
