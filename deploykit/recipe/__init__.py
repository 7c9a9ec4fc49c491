"""The recipe, deploy.toml: everything that deploykit needs to be told about a model."""

from deploykit.recipe.reading import find_recipe, load_recipe, names_a_module, split_source
from deploykit.recipe.schema import Recipe

__all__ = ["Recipe", "find_recipe", "load_recipe", "names_a_module", "split_source"]
