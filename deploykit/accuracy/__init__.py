"""How far results are from their reference, and how far they may be."""

from deploykit.accuracy.budget import Budget
from deploykit.accuracy.comparison import Accuracy, Baseline, Comparison, Metric, Scores, Tally
from deploykit.accuracy.meters import OutputAccuracy, decibels
from deploykit.accuracy.silence import Silence

__all__ = [
    "Accuracy",
    "Baseline",
    "Budget",
    "Comparison",
    "Metric",
    "OutputAccuracy",
    "Scores",
    "Silence",
    "Tally",
    "decibels",
]
