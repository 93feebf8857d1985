"""Caches the most recently parsed host binaries."""

import functools

from kilnjit._cpp.host_image import HostImage
from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe

_image = functools.lru_cache(maxsize=16)(HostImage)


def image_of(recipe: Recipe, artifact: Artifact) -> HostImage:
    return _image(artifact.binary, artifact.report.variables, recipe.link_flags)
