"""Real models for the tests. They are pulled on first use, and never become the user's default."""

from llmuxd.tools.pull.catalog import RECIPES
from llmuxd.tools.pull.fetch import pull_recipe


def smol_model_path():
    return pull_recipe(RECIPES["smollm2"])


def granite_model_path():
    return pull_recipe(RECIPES["granite"])


def minilm_model_path():
    return pull_recipe(RECIPES["minilm"])
