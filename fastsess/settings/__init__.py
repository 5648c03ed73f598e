"""The settings that all models share, and the means to declare a model's own. Nothing here imports torch."""

from fastsess.settings.declaration import RECIPES, Declaration, setting
from fastsess.settings.sections import AttributeSettings, Settings

__all__ = ["RECIPES", "AttributeSettings", "Declaration", "Settings", "setting"]
