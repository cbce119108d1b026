"""The scikit-learn estimators: they check arguments and inputs, and hold a `FittedModel`."""
