"""How far results are from their reference, and how far they may be."""

from deploykit.accuracy.budget import Budget
from deploykit.accuracy.comparison import Accuracy, Comparison, Metric, OutputAccuracy, decibels

__all__ = ["Accuracy", "Budget", "Comparison", "Metric", "OutputAccuracy", "decibels"]
