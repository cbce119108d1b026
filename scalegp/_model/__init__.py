"""A fitted model, and all that can be asked of it. The estimators are a front for it."""
