"""Adds the registered operators to the keys of torch.compile's disk caches.

torch's keys have only an operator's name, but a compiled graph also relies on its schema, and on its outputs' dtypes
and shapes. Every key gets every operator, since a key is made before torch knows which ones the backward pass calls.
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
    """`fingerprint` returns data for JSON, which must be the same in every process until the operator changes."""
    if not _fingerprints:
        if _CODE_CACHE in sys.modules:
            _extend_keys(sys.modules[_CODE_CACHE])
        else:  # Importing Inductor takes seconds, which a program that compiles nothing must not pay.
            sys.meta_path.insert(0, KilnjitFinder(_CODE_CACHE, _extend_keys))
    _fingerprints[name] = fingerprint


def source_digest(program: Program) -> str:
    """Return a digest of a program's options, its sources and all the user's headers that those could include."""
    environment = settings.read()
    options = program.options.under(environment)
    sources = program.sources
    recipe = make_recipe.from_sources("object", sources.origins, sources.peek(), options, environment, ())
    headers = include_scan.headers(recipe, environment)
    contents = sorted(digest(include_scan.content(resolve(path, recipe.links))) for path in headers)
    return digest_of([recipe.portable_facts(), contents, options.dtypes])


def _extend_keys(codecache: ModuleType) -> None:
    """Add an attribute to the object whose attributes torch hashes. AOTAutograd's cache uses a subclass of it."""
    details = codecache.FxGraphHashDetails
    initialise = details.__init__

    @functools.wraps(initialise)
    def with_operators(self: Any, *args: Any, **keywords: Any) -> None:
        self.kilnjit_operators = digest_of([(name, make()) for name, make in sorted(_fingerprints.items())])
        initialise(self, *args, **keywords)

    details.__init__ = with_operators
