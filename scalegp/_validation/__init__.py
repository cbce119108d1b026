"""Scores of predictions against observations, reports and conformal intervals."""
