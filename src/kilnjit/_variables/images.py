"""Keeps the images of the host binaries that were looked at last."""

import functools

from kilnjit._bindings.host_image import HostImage
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.recipe import Recipe

_image = functools.lru_cache(maxsize=16)(HostImage)


def image_of(recipe: Recipe, artifact: Artifact) -> HostImage:
    return _image(artifact.binary, artifact.report.variables, recipe.link_flags)
