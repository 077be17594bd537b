"""Speedster's interface. Importing this does not import torch."""

from burnish._speedster.optimize import optimize_model
from burnish._speedster.records import optimization_report
from burnish._speedster.saving import load_model, save_model

__all__ = ["load_model", "optimization_report", "optimize_model", "save_model"]
