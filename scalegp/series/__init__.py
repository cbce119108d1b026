"""Forecasts of a model that has a time: as a table, checked on the past, and drawn."""

from scalegp.series._forecasts import backtest, forecast, plot

__all__ = ["backtest", "forecast", "plot"]
